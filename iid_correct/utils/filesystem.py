"""Atomic writes."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from iid_correct.errors import WriteError

StrPath = str | os.PathLike[str]


@contextmanager
def create_staging_directory(parent: Path, destination: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`. An OSError is reported against `destination`."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".iid-correct-") as directory:
            yield Path(directory)
    except OSError as error:
        raise WriteError(
            f"Cannot write {destination}: {error.strerror}. Check the path, its permissions and "
            "the free space."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path with the same file name, which replaces `path` if the block succeeds.

    Other files that the block writes to the staging directory are moved first.
    """
    with create_staging_directory(path.parent, path) as staging_directory:
        yield staging_directory / path.name
        for file in sorted(staging_directory.iterdir(), key=lambda file: file.name == path.name):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
            file.replace(path.with_name(file.name))


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all files to staging paths, and only then replace the destinations."""
    with ExitStack() as stack:
        for path, content in contents.items():
            stack.enter_context(write_atomically(path)).write_bytes(content)
