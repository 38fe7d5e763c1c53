"""The `onnx-ops` command.

Each module named in `COMMANDS` has `add_parser(commands)`, which adds its parser and sets the default `run` to a
function of the parsed options that returns the exit status (None is 0). It imports torch only inside that function.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

from exporter.errors import OnnxOpsError

COMMANDS = ("export", "validate", "run", "generate", "coverage", "placement")
Commands: TypeAlias = "argparse._SubParsersAction[Any]"

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    options = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has no check mark, for one
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = options.run(options) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("onnx-ops: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _PIPE_CLOSED
    except Exception as error:
        if options.traceback:
            raise
        print(f"onnx-ops: error: {_message(error)}", file=sys.stderr)
        return 1


class _Intermixed(argparse.ArgumentParser):
    """Lets options stand between the positional arguments, as in `generate MODEL --chat PROMPT`."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:  # before Python 3.13, the call below comes back here
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnx-ops", description="Export PyTorch models to ONNX, and prove the result on ONNX Runtime."
    )
    parser.add_argument("--version", action="version", version=f"onnx-ops {installed_version()}")
    parser.add_argument("--traceback", action="store_true", help="show where in the code an error came from")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_Intermixed)
    for name in COMMANDS:
        importlib.import_module(f"exporter.cli.{name}").add_parser(commands)
    return parser


def add_provider_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="where ONNX Runtime runs; cuda never falls back (default: CUDA where it works, else the CPU)",
    )


def installed_version() -> str:
    try:
        return importlib.metadata.version("onnx-ops")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _message(error: Exception) -> str:
    if isinstance(error, OnnxOpsError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}\n`onnx-ops --traceback ...` shows where this came from."


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"onnx-ops: warning: {message}", file=sys.stderr)
