"""Exporting a function, and comparing the file with eager PyTorch independently of the product's validation."""

import collections
import copy

import onnx
import torch
from torch.utils import _pytree as pytree

import exporter
from exporter.capture.conditions import ARITHMETIC_GUARD
from exporter.graph.origin import Origin
from exporter.lowering.bindings import OVERFLOW_GUARD

TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}


def ramp(*shape, dtype=torch.float32):
    """1, 2, 3, ...: every element differs, so one read from the wrong place shows."""
    return torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape).to(dtype).clone()


def assert_exports(function, *args, dynamic=None, more=(), tolerance=None, **options):
    """Check the results and the mutated inputs at `args` and at each tuple in `more`. Returns the export.

    `dynamic` has, for each argument, None or a list of its dynamic axes, or a dict that names them.
    """
    if isinstance(function, torch.nn.Module):
        function.eval()
    shapes = dynamic and [
        dict.fromkeys(axes, torch.export.Dim.DYNAMIC) if isinstance(axes, (list, tuple)) else axes for axes in dynamic
    ]
    exported = exporter.export(function, args, dynamic_shapes=shapes, **{"verify": False, **options})
    onnx.checker.check_model(exported.model_proto, full_check=True)
    for inputs in (args, *more):
        ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        with torch.no_grad():
            assert_same((exported(*ours), ours), (function(*theirs), theirs), tolerance)
    return exported


def assert_same(actual, expected, tolerance=None):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {index}"
            continue
        assert ours.dtype == theirs.dtype, f"result {index}"
        inexact = theirs.is_floating_point() or theirs.is_complex()
        limit = (TOLERANCE.get(theirs.real.dtype, 1e-4) if tolerance is None else tolerance) if inexact else 0
        if theirs.is_floating_point():
            ours, theirs = ours.double(), theirs.double()
        torch.testing.assert_close(
            ours, theirs, rtol=limit, atol=limit, equal_nan=True, msg=lambda text, at=index: f"result {at}: {text}"
        )


def op_counts(exported):
    return collections.Counter(node.op_type for node in exported.model.graph.all_nodes())


def requirements(exported):
    """The file's guards, but for those on Python's own arithmetic: 64 bits, a divisor of 0, an int made of NaN."""
    nodes = (node for node in exported.model.graph.all_nodes() if Origin.of(node).op != ARITHMETIC_GUARD)
    return [node.name for node in nodes if node.name.startswith("requires ") and OVERFLOW_GUARD not in node.name]
