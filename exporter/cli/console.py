"""Where a command's words go, under `--json` and `--quiet` too."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from exporter.text import printable

FORMAT_VERSION = 1


def add_console_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for scripts").add_argument
    add("--json", action="store_true", help="print the result or the error as JSON, and nothing else")
    add("-q", "--quiet", action="store_true", help="show no progress and no summary")


@dataclasses.dataclass(frozen=True)
class Console:
    out: TextIO  # the real standard output
    json: bool = False
    quiet: bool = False

    def progress(self, text: str) -> None:
        if not self.quiet:
            print(printable(text), file=sys.stderr, flush=True)

    @staticmethod
    def warning(text: str) -> None:
        """Past Python's filters, with which a model's code often silences every warning."""
        print(f"onnx-ops: warning: {printable(text)}", file=sys.stderr)

    def summary(self, text: str) -> None:
        if not self.quiet:
            self.result(text)

    def result(self, text: str) -> None:
        if not self.json:
            print(printable(text), file=self.out, flush=True)

    def generated(self, text: str, end: str = "\n") -> None:
        """A model's own text is data to a file or a pipe, and must not steer a terminal."""
        if not self.json:
            shown = "\t".join(map(printable, text.split("\t"))) if self.out.isatty() else text
            print(shown, end=end, file=self.out, flush=True)

    def data(self, data: object) -> None:
        if self.json:
            print(json.dumps(data, indent=2), file=self.out, flush=True)

    @contextlib.contextmanager
    def printing(self) -> Iterator[None]:
        """For results that are written to `sys.stdout`, such as tables."""
        with contextlib.redirect_stdout(self.out):
            yield


@contextlib.contextmanager
def reserved_stdout(*, until_exit: bool) -> Iterator[TextIO]:
    """Standard output for the caller alone. What Python, a C library or a child process prints goes to stderr."""
    original = sys.stdout
    original.flush()
    is_replaced = original is not sys.__stdout__
    if is_replaced:  # whoever replaced it reads no descriptor
        with contextlib.redirect_stdout(sys.stderr):
            yield original
        return
    with open(os.dup(1), "w", encoding=original.encoding, errors="backslashreplace") as reserved:
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            original.flush()
            if not until_exit:
                os.dup2(reserved.fileno(), 1)
