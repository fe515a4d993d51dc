import csv
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import iid_correct
from iid_correct.activations.layout import Layout
from iid_correct.concepts.concepts import Concepts
from iid_correct.correction.operator import Operator
from iid_correct.data.classes import Classes
from iid_correct.data.csv_manifest import DELIMITERS, read_manifest
from iid_correct.exporters.insertion import insert_correction
from iid_correct.onnx_graph.session import CPU, GraphSession
from tests.helpers import build_small_cnn, make_random_correction

SIDES = st.integers(1, 7)
WORDS = st.text(st.characters(categories=["L", "N"], include_characters=" ,;|\"'="), min_size=1)
WORDS = WORDS.map(str.strip).filter(bool)


@st.composite
def generate_operators(draw):
    layout, channels, units = draw(st.sampled_from(Layout)), draw(SIDES), draw(SIDES)
    rng = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    shapes = (channels, units), (units,), (units, channels)
    tensors = (torch.randn(shape, generator=rng) for shape in shapes)
    return Operator(draw(WORDS), layout, draw(st.booleans()), *tensors)


@given(generate_operators(), SIDES, SIDES, SIDES)
def test_onnx_operator_matches_torch_in_every_layout(operator, images, height, width):
    channels = len(operator.filters)
    shape = {
        Layout.NCHW: (images, channels, height, width),
        Layout.NHWC: (images, height, width, channels),
        Layout.TOKENS: (images, height, channels),
        Layout.VECTORS: (images, channels),
    }[operator.layout]
    text = f"""<ir_version: 8, opset_import: ["": 13]>
    g (float{list(shape)} x) => (float{list(shape)} y) {{ h = Identity(x) y = Identity(h) }}"""
    model = ir.from_proto(onnx.parser.parse_model(text))
    model.graph[0].outputs[0].dtype = ir.DataType.FLOAT
    insert_correction(model, model.graph[0].outputs, [operator], None)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    [actual] = GraphSession(model, CPU, "test")(x)
    torch.testing.assert_close(
        actual, operator.layout.apply_channels_last(operator, x), atol=1e-4, rtol=1e-4
    )


@given(
    st.lists(generate_operators(), min_size=1, unique_by=lambda entry: entry.layer),
    st.lists(st.text(), min_size=2),
)
@pytest.mark.slow
def test_correction_round_trips_through_file(written, names):
    correction = replace(
        make_random_correction(build_small_cnn(), [], 24),
        classes=Classes(count=len(names), names=names),
        concepts=tuple(
            Concepts(operator.layer, operator.filters, operator.biases, operator.shifts)
            for operator in written
        ),
        operators=tuple(written),
    )
    with tempfile.TemporaryDirectory() as directory:
        correction.save(path := Path(directory, "d.safetensors"))
        loaded = iid_correct.load(path)
    assert loaded.to_bytes() == correction.to_bytes()
    assert loaded.classes.names == tuple(names)
    for new, old in zip(loaded.operators, written, strict=True):
        assert (new.layer, new.layout, new.clamp) == (old.layer, old.layout, old.clamp)
        assert all(
            getattr(new, entry).equal(getattr(old, entry))
            for entry in ("filters", "biases", "shifts")
        )


@given(
    st.dictionaries(WORDS.map("{}.png".format), WORDS, min_size=1),
    st.sampled_from(DELIMITERS),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([[], [["My images", ""], []]]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_manifest_parses_under_any_spreadsheet_dialect(
    labels, delimiter, end, codec, title, quoting
):
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator=end, quoting=quoting
    )
    rows = [[label, f"in\\{name}"] for name, label in labels.items()]
    writer.writerows([*title, [" Label", "PATH "], *rows, ["", ""]])
    with tempfile.TemporaryDirectory() as directory:
        (table := Path(directory, "t.csv")).write_bytes(text.getvalue().encode(codec))
        read = {row.path: row.label for row in read_manifest(table)}
    assert read == {Path(directory, "in", name): label for name, label in labels.items()}
