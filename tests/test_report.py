import io
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import iid_correct
from iid_correct.correction.schema import ConceptName
from iid_correct.data.classes import Classes
from iid_correct.demo.dataset import MODEL_REFERENCE
from tests.helpers import build_small_cnn, is_watermarked, write_noise_images

MARKUP_NAME = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def markup_report(chess_directory, corrected, tmp_path_factory):
    """A report whose file and class names are markup."""
    directory = tmp_path_factory.mktemp("private")
    (images := directory / "images").mkdir()
    for path in sorted((chess_directory / "images").iterdir())[::3]:
        shutil.copy(path, images / f"{MARKUP_NAME}{path.name}")
    names = ("<!-- comparison -->", "</script>knight", MARKUP_NAME)
    correction = replace(corrected, classes=Classes(count=3, names=names))
    model = iid_correct.load_model(MODEL_REFERENCE, chess_directory / "weights.safetensors")
    iid_correct.report(correction, model, images, directory / "report.html")
    return directory / "report.html"


def test_report_escapes_names_and_fetches_nothing(browser_page, markup_report):
    requests, errors = [], []
    browser_page.on("request", lambda entry: requests.append(entry.url))
    browser_page.on("pageerror", lambda entry: errors.append(entry))
    browser_page.goto(markup_report.as_uri())
    assert (requests, errors, browser_page.title()) == (
        [markup_report.as_uri()],
        [],
        "iid-correct report",
    )
    assert browser_page.locator(".chip.towards").first.inner_text() == MARKUP_NAME
    captions = browser_page.locator("details").first.locator("figcaption").all_inner_texts()
    assert [is_watermarked(text.removeprefix(MARKUP_NAME)) for text in captions].count(True) >= 5
    assert markup_report.parent.name not in markup_report.read_text()


def test_concept_table_filters_and_sorts(browser_page, markup_report):
    browser_page.goto(markup_report.as_uri())
    rows = browser_page.locator("#concepts tbody tr:visible")
    everything = rows.count()
    browser_page.get_by_role("searchbox").fill("KNIGHT")
    assert 0 < rows.count() < everything
    assert all("knight" in text for text in rows.all_inner_texts())
    browser_page.get_by_role("button", name="Fires on").click()
    shares = [float(text.rstrip("%")) for text in rows.locator("td:nth-child(5)").all_inner_texts()]
    assert shares == sorted(shares, reverse=True) != sorted(shares)


@pytest.mark.parametrize("width", [375, 1366])
def test_report_shows_top_suspect_within_viewport(browser_page, markup_report, width):
    browser_page.set_viewport_size({"width": width, "height": 768})
    browser_page.goto(markup_report.as_uri())
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert browser_page.locator("figure").first.bounding_box()["y"] < 300


@pytest.mark.slow
def test_comparison_persists_until_correction_changes(
    run_cli, project_directory, chess_directory, learned
):
    page = project_directory / "report.html"
    run_cli("report")
    assert "McNemar" not in page.read_text()
    run_cli("compare", chess_directory / "test", "--overlay", chess_directory / "watermark.png")
    compared = page.read_text()
    assert "With the overlay: " in compared
    assert str(chess_directory) not in compared
    run_cli("report")
    assert page.read_text() == compared
    learned.save(project_directory / "directions.safetensors")
    run_cli("report")
    assert "McNemar" not in page.read_text()


def test_report_renders_for_layer_without_positions(tmp_path):
    preprocessing = {"size": (24, 32), "mean": (0.5,) * 3, "std": (0.25,) * 3}
    images, page = write_noise_images(tmp_path / "images", 40), tmp_path / "report.html"
    iid_correct.learn(build_small_cnn(), images, layers=["6"], report=page, **preprocessing)
    assert "layer 6" in page.read_text()


def get_visible_cells(page, column):
    return page.locator(f"#concepts tbody tr:visible td:nth-child({column})").all_inner_texts()


def test_search_prefers_exact_match_and_keeps_page_position(browser_page, markup_report):
    browser_page.goto(markup_report.as_uri())
    search_box = browser_page.get_by_role("searchbox")
    search_box.fill("3")
    assert get_visible_cells(browser_page, 1) == ["3"]
    position = search_box.bounding_box()["y"]
    search_box.fill("no such class")
    assert browser_page.locator("#concepts [role=status]").inner_text() == "No concept matches."
    assert search_box.bounding_box()["y"] == position


def test_sorting_by_layer_follows_depth_and_resets_scroll(browser_page, markup_report):
    browser_page.goto(markup_report.as_uri())
    by_depth = [*dict.fromkeys(get_visible_cells(browser_page, 4))]
    container = browser_page.locator("#concepts .scroll")
    container.evaluate("element => element.scrollTop = 900")
    browser_page.get_by_role("button", name="Layer").click()
    assert [*dict.fromkeys(get_visible_cells(browser_page, 4))] == by_depth[::-1]
    assert container.evaluate("element => element.scrollTop") == 0


def test_search_survives_back_navigation(browser_page, markup_report):
    browser_page.goto(markup_report.as_uri())
    browser_page.get_by_role("searchbox").fill("3")
    browser_page.goto("about:blank")
    browser_page.go_back()
    expect(browser_page.locator("#concepts tbody tr:visible")).to_have_count(1)


def test_copy_without_clipboard_selects_command_and_resets(browser_page, markup_report, corrected):
    browser_page.add_init_script("delete Navigator.prototype.clipboard")
    browser_page.goto(markup_report.as_uri())
    (button := browser_page.locator(".command button")).click()
    expect(button).to_have_text("Selected")
    selection = browser_page.evaluate("getSelection().toString()")
    assert selection == f"iid-correct suppress {corrected.suppressed[0]}"
    expect(button).to_have_text("Copy")


def test_printed_report_has_every_row_and_marks_suspects(browser_page, markup_report, corrected):
    browser_page.goto(markup_report.as_uri())
    browser_page.emulate_media(media="print")
    for selector, axis in (("#concepts .scroll", "Height"), ("figcaption", "Width")):
        element = browser_page.locator(selector).first
        assert element.evaluate(f"element => element.scroll{axis} - element.client{axis}") <= 1
    rows = zip(get_visible_cells(browser_page, 1), get_visible_cells(browser_page, 7), strict=True)
    assert {int(key) for key, role in rows if role == "suspect"} == {
        s.id for s in corrected.suspects
    }


def test_artifact_is_shown_only_where_detector_fires(chess_model, chess_directory, corrected):
    def is_shown(artifact):
        correction = replace(
            corrected,
            suspects=corrected.suspects[:1],
            artifacts={corrected.suppressed[0]: artifact},
        )
        iid_correct.report(
            correction, chess_model, chess_directory / "images", page := io.StringIO()
        )
        return "Estimated artifact" in page.getvalue()

    [artifact] = corrected.artifacts.values()
    assert is_shown(artifact)
    assert not is_shown(artifact.rotate(180))


def test_comparison_shows_classes_in_turn_with_predictions(
    browser_page, chess_model, chess_directory, corrected, tmp_path
):
    result = iid_correct.compare(
        corrected, chess_model, chess_directory / "test", overlay=chess_directory / "watermark.png"
    )
    page = tmp_path / "report.html"
    iid_correct.report(corrected, chess_model, chess_directory / "images", page, comparison=result)
    browser_page.set_viewport_size({"width": 390, "height": 720})
    browser_page.goto(page.as_uri())
    captions = [
        text.splitlines()
        for text in browser_page.locator("#comparison figcaption").all_inner_texts()
    ]
    fixed_labels = {
        change.label for change in result.overlay.changes if change.corrected == change.label
    }
    assert len(fixed_labels) > 1
    assert {f"label: {label}" for label in fixed_labels} <= {lines[1] for lines in captions}
    assert {lines[3].partition(":")[0] for lines in captions} == {"corrected"}
    table = browser_page.locator("#comparison .scroll")
    assert table.evaluate("element => element.scrollWidth - element.clientWidth") <= 1


@pytest.mark.slow
def test_command_follows_names_and_second_suppress(
    browser_page, chess_model, chess_directory, corrected, tmp_path
):
    ids = [suspect.id for suspect in corrected.suspects[:2]]
    named = replace(corrected, names={ids[0]: ConceptName(text="word", iou=0.5)})
    page = tmp_path / "report.html"
    iid_correct.suppress(
        named,
        chess_model,
        chess_directory / "images",
        ["word", ids[1]],
        fit="paper",
        force=True,
        report=page,
    )
    browser_page.goto(page.as_uri())
    command = browser_page.locator(".command code")
    assert command.inner_text() == f"iid-correct suppress {ids[0]} {ids[1]}"
    browser_page.locator("[name=suspect]").first.uncheck()
    assert command.inner_text() == f"iid-correct suppress {ids[1]}"
    browser_page.get_by_role("searchbox").fill("word")
    assert get_visible_cells(browser_page, 1) == [str(ids[0])]
