"""Writing a file so that a failure or a kill never leaves half of it under its name."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from exporter.errors import ModelFileError
from exporter.isolation.interrupts import termination_unwinds

if sys.platform != "win32":
    import fcntl

_DESCRIPTORS = "/proc/self/fd"
_DRAFT_SUFFIX = ".onnx-ops.tmp"
_own_drafts: set[str] = set()  # on some network file systems, a lock does not bind the process that holds it


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended without an error."""
    with writing_errors(path):
        check_writable(path)
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        with termination_unwinds(), contextlib.ExitStack() as owner:
            with drafting(path.parent, mode_of(path), owner) as (draft, file):
                yield file
            os.replace(draft, path)


@contextlib.contextmanager
def drafting(folder: Path, mode: int | None, owner: contextlib.ExitStack) -> Iterator[tuple[Path, IO[bytes]]]:
    """A hidden file that lasts until `owner` closes. Its lock tells it from one whose process was killed."""
    _remove_abandoned_drafts(folder)
    draft = folder / f".{secrets.token_hex(8)}{_DRAFT_SUFFIX}"
    _own_drafts.add(draft.name)
    owner.callback(_own_drafts.discard, draft.name)
    owner.callback(draft.unlink, missing_ok=True)
    with _creating(draft, mode) as file:
        if sys.platform != "win32":
            owner.callback(os.close, descriptor := os.dup(file.fileno()))
            with contextlib.suppress(OSError):  # where there are no locks, no draft is taken for abandoned either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield draft, file


def _remove_abandoned_drafts(folder: Path) -> None:
    if sys.platform != "win32":
        drafts = folder.glob(f".{'[0-9a-f]' * 16}{_DRAFT_SUFFIX}")
        for draft in (draft for draft in drafts if draft.name not in _own_drafts):
            with contextlib.suppress(OSError), draft.open("r+b") as file:
                if draft.stat().st_size:  # an empty one may be about to get its lock
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


@contextlib.contextmanager
def _creating(path: Path, mode: int | None) -> Iterator[IO[bytes]]:
    """A new file. Where the system allows, it gets its name only when complete, so that a kill leaves no litter."""
    nameless = _open_nameless(path.parent)
    with nameless or path.open("xb") as file:
        try:
            if mode is not None:
                os.chmod(file.fileno() if nameless else path, mode)
            yield file
            file.flush()
        except BaseException:
            if not nameless:
                with contextlib.suppress(OSError):  # closing flushes, and fails again on a full disk
                    file.close()
                path.unlink()
            raise
        if nameless:
            # Only with a descriptor does Python call linkat, which follows the link; an absolute path ignores it.
            os.link(f"{_DESCRIPTORS}/{file.fileno()}", path, src_dir_fd=file.fileno())


@contextlib.contextmanager
def folder_for(file: Path) -> Iterator[None]:
    """A failure leaves no empty folder."""
    created = [folder for folder in file.parents if not os.path.lexists(folder)]
    try:
        with writing_errors(file):
            if created:
                file.parent.mkdir(parents=True)
        check_writable(file)
        yield
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()


def mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.is_file() else None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: Path) -> None:
    with writing_errors(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # raises for a loop of links
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, f"there is no folder {path.parent}")
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only")
        if not is_stream(path) and not os.access(path.parent, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "its folder is read-only")


def check_not_among(output: str | os.PathLike[str], inputs: Iterable[str | Path]) -> None:
    for path in inputs:
        if os.path.isfile(path) and os.path.isfile(output) and os.path.samefile(path, output):
            raise ModelFileError(f"cannot write {output}: it is an input of this command, and would be lost")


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


def _open_nameless(folder: Path) -> IO[bytes] | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):  # not every file system has it
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
