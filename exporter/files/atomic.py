"""Writing a file so that a failure or a kill never leaves half of it under its name."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from exporter.errors import ModelFileError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block ends without an error."""
    with writing_errors(path):
        check_writable(path)
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        draft = path.with_name(f".{secrets.token_hex(8)}.onnx-ops.tmp")
        try:
            with draft.open("xb") as file:
                yield file
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: Path) -> None:
    with writing_errors(path):
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, f"there is no folder {path.parent}")
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only")
        if not is_stream(path) and not os.access(path.parent, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "its folder is read-only")


def is_stream(path: Path) -> bool:
    """Whether this is a device or a pipe, which is written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def writing_errors(destination: object) -> Iterator[None]:
    try:
        yield
    except ModelFileError:
        raise
    except OSError as error:
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or str(error)
        raise ModelFileError(f"cannot write {destination}: {cause}") from error
