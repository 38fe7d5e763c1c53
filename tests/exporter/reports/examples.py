"""Models and reports that the tests of several formats share."""

import torch
from onnxscript import opset21 as op

from exporter.errors import Problem
from exporter.reports.coverage_report import CoverageReport, OpCoverage
from exporter.reports.library_coverage import LibraryCoverage


@torch.library.custom_op("coverage_test::gate", mutates_args=())
def gate(x: torch.Tensor, gain: float = 1.0, *, shift: float = 0.5) -> torch.Tensor:
    return torch.frombuffer(bytearray((x * gain + shift).numpy().tobytes()), dtype=x.dtype).view(x.shape)


@torch.library.custom_op("coverage_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return gate(x, 2.0, shift=0.0)


for custom in (gate, twice):
    custom.register_fake(lambda x, *_, **__: torch.empty_like(x))

PIECES = torch.library.Library("coverage_test", "FRAGMENT")
PIECES.define("composite(Tensor x) -> Tensor")
PIECES.impl("composite", lambda x: x.exp().neg(), "CompositeImplicitAutograd")

TABLE = {torch.ops.coverage_test.twice.default: lambda x: op.Add(x, x)}


def with_gaps(x):
    y = gate(x.relu(), 2.0)
    y = twice(y.tan()).double().relu()
    return gate(torch.ops.coverage_test.composite(y))


def gaps_source():
    return with_gaps, (torch.randn(3),)


def whole_source():
    print("chatter")
    return {"model": lambda x: twice(x), "args": (torch.randn(3),), "custom_translation_table": TABLE}


MARKUP = (
    """</script></title><img src=x onerror="document.title='run'"> [red]a|b[/red] `c` **d** _e_ ~~f~~ &amp; """
    r"{{ 7 * 7 }} [g](h) :smile: \| $i$ '"
)


def report_full_of(text):
    entry = OpCoverage(text, 2, (text,), {"missing": 1, "library": 1}, {text: 1}, False, (text,), (text, text))
    return CoverageReport(text, "portable", 21, (entry,), (Problem(text, text, text),), (text,))


def library():
    """abs is ahead of the peer, mm has a gap in int64 only, and sort is behind."""
    operators = {
        "abs": {"float32": "ok", "float32/dynamic": "ok", "float32/torch.onnx": "WRONG", "int64": "ok"},
        "mm": {"float32": "ok", "float32/torch.onnx": "ok", "float32/table": "ok", "int64": "unrunnable"},
        "sort": {"float32": "refused", "float32/dynamic": "WRONG", "float32/torch.onnx": "ok"},
    }
    gaps = [{"operators": ["mm"], "columns": ["int64"], "verdict": "unrunnable", "reason": "No kernel."}]
    header = {"format_version": 1, "versions": {"torch": "2.99"}, "seed": 7, "samples": 3}
    return LibraryCoverage(header | {"operators": operators, "gaps": gaps})
