"""The `onnx-ops` command.

Each module named in `COMMANDS` has `add_parser(commands)`, which adds its parser and sets the default `run` to a
function of the parsed options that returns the exit status (None is 0). It imports torch only inside that function,
and writes through `options.console`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import exporter
from exporter.cli.console import FORMAT_VERSION, Console, add_console_options, reserved_stdout
from exporter.errors import OnnxOpsError, UnsupportedError, ValidationError
from exporter.isolation.imports import own_the_process
from exporter.isolation.interrupts import stopping_native_calls
from exporter.runtime import PROVIDER  # and with it, no telemetry
from exporter.text import printable

COMMANDS = ("export", "validate", "run", "generate", "profile", "coverage", "placement")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has no check mark, for one
    if argv is None:
        own_the_process()
    options = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with contextlib.ExitStack() as stack:
            out = sys.stdout
            if options.json or options.quiet:
                out = stack.enter_context(reserved_stdout(until_exit=argv is None))
            options.console = Console(out, options.json, options.quiet)
            return _run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _PIPE_CLOSED


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    try:
        return build_parser().parse_args(argv)
    except _UsageError as error:
        Console(sys.stdout, json="--json" in argv).data(_error_data("UsageError", error.message))
        argparse.ArgumentParser.error(error.parser, printable(error.message))


def _run(options: argparse.Namespace) -> int:
    if options.quiet:
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")  # read when those are imported
    try:
        with warnings.catch_warnings(), stopping_native_calls():
            warnings.showwarning = _show_warning
            status = options.run(options) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        options.console.data(_error_data("Interrupted", "interrupted"))
        print("onnx-ops: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        raise
    except Exception as error:
        options.console.data(_error_data(_kind(error), _message(error), **_details(error)))
        if options.traceback:
            raise
        print(f"onnx-ops: error: {_message(error)}", file=sys.stderr)
        return 1


@dataclasses.dataclass
class _UsageError(Exception):
    parser: argparse.ArgumentParser
    message: str


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(self, message)


class _Intermixed(_Parser):
    """Lets options stand between the positional arguments, as in `generate MODEL --chat PROMPT`."""

    _is_parsing = False

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if self._is_parsing:  # before Python 3.13, the call below comes back here
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnx-ops", description="Export PyTorch models to ONNX, and prove the result on ONNX Runtime."
    )
    parser.add_argument("--version", action="version", version=f"onnx-ops {exporter.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where in the code an error came from")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_Intermixed)
    for name in COMMANDS:
        importlib.import_module(f"exporter.cli.{name}").add_parser(commands)
        add_console_options(commands.choices[name])
    return parser


def add_provider_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider",
        type=_provider,
        metavar="{auto,cpu,cuda,cuda:N}",
        default="auto",
        help="where ONNX Runtime runs; cuda never falls back (default: CUDA where it works, else the CPU)",
    )


def _provider(text: str) -> str:
    if not PROVIDER.fullmatch(text):
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, not {text!r}")
    return text


def add_target_options(add: Callable[..., object], default_target: str | None) -> None:
    """The names and the range are written out, since the table of targets imports torch."""
    add(
        "--target",
        choices=["portable", "cpu", "cuda"],
        default=default_target,
        help="cpu and cuda may use fused ops (default: portable)",
    )
    add("--opset", type=int, metavar="N", help="from 11 to 24 (default: 21, or 22 where cuda gains from it)")


def _message(error: Exception) -> str:
    if isinstance(error, OnnxOpsError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {printable(first_line)}\n`onnx-ops --traceback ...` shows where this came from."


def _kind(error: Exception) -> str:
    public = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in exporter.__all__)
    return next(public, "InternalError")


def _error_data(kind: str, message: str, **details: object) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, "error": {"kind": kind, "message": message, **details}}


def _details(error: Exception) -> dict[str, object]:
    if isinstance(error, UnsupportedError):
        return {"problems": list(map(dataclasses.asdict, error.problems))}
    if isinstance(error, ValidationError) and error.report is not None:
        return {"report": error.report.to_dict()}
    return {}


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    Console.warning(str(message))
