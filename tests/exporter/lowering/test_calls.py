"""How a call is resolved, and what is said when it cannot be."""

import math

import onnxscript
import pytest
import torch
from onnxscript import opset18 as op

import exporter
from exporter.graph.origin import Origin
from tests.support import assert_exports, op_counts, ramp

library = torch.library.Library("calls_test", "DEF")
library.define("composite(Tensor x, float by=2.0) -> Tensor")
library.impl("composite", lambda x, by=2.0: x.sin() * by, "CompositeImplicitAutograd")
library.define("bump_(Tensor(a!) x) -> ()")
library.impl("bump_", lambda x: x[0].add_(1) is None or None, "CompositeImplicitAutograd")


@torch.library.custom_op("calls_test::opaque", mutates_args=())
def opaque(x: torch.Tensor, by: float = 3.0) -> torch.Tensor:
    return torch.frombuffer(bytearray((x * by).numpy().tobytes()), dtype=x.dtype).view(x.shape)


@torch.library.custom_op("calls_test::other", mutates_args=())
def other(x: torch.Tensor) -> torch.Tensor:
    return opaque(x[x > 2], 1.0)


opaque.register_fake(lambda x, by=3.0: torch.empty_like(x))
other.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def test_an_op_with_a_decomposition_needs_nothing_more():
    def program(x):
        y = torch.ops.calls_test.composite(x)
        torch.ops.calls_test.bump_(y.t())
        return y

    assert_exports(program, ramp(2, 3), dynamic=[[0]], more=[(ramp(4, 3),)])


def test_one_error_lists_every_missing_op_with_its_line():
    def program(x):
        y = other(x)
        return opaque(y.reshape(y.shape[0], 1) + 1)

    with pytest.raises(exporter.UnsupportedError) as caught:
        exporter.export(program, (ramp(4),))
    first, second = caught.value.problems
    assert (first.op, second.op) == ("calls_test.other.default", "calls_test.opaque.default")
    assert first.source.endswith("y = other(x)")
    assert "custom_translation_table" in second.cause


@onnxscript.script(default_opset=op)
def scripted(x: onnxscript.FLOAT, by: float = 3.0) -> onnxscript.FLOAT:
    return x * by


@pytest.mark.parametrize("function", [scripted, lambda x, by=3.0: op.Mul(x, by), lambda x, by: x * op.CastLike(by, x)])
def test_the_users_table_takes_what_the_peers_does(function):
    table = {torch.ops.calls_test.opaque.default: function}
    assert_exports(lambda x: opaque(x).relu() + opaque(x, 0.5), ramp(3), custom_translation_table=table)


def test_the_users_table_comes_first_for_in_place_forms_too():
    table = {torch.ops.aten.relu.default: lambda x: op.Max(x, 0.0)}
    exported = assert_exports(lambda x: (x - 2).relu_(), ramp(3), custom_translation_table=table)
    assert op_counts(exported) == {"Sub": 1, "Max": 1}


def test_a_users_function_that_gives_the_wrong_dtype_is_refused():
    table = {torch.ops.aten.relu.default: lambda x: op.Cast(x, to=7)}
    with pytest.raises(exporter.UnsupportedError, match=r"torch\.int64 where PyTorch gives torch\.float32"):
        exporter.export(torch.relu, (ramp(3),), custom_translation_table=table)


def test_arithmetic_on_sizes_is_pythons():
    def program(x):
        n = x.shape[0]
        whole = (2 - n) // 4, -n % 4, math.ceil(n / 3), math.floor(n * 0.7), round(n / 2), max(n - 5, 0), n**2, 2**n
        return whole, x * n**-0.5, x + (n > 4), x * torch.sym_float(n) / 3, torch.sym_ite(n > 4, n, -n)

    assert_exports(program, ramp(6), dynamic=[[0]], more=[(ramp(size),) for size in (5, 7, 13)])


def test_pieces_of_a_dynamic_axis():
    def program(x):
        return x.chunk(2), x.split([2, x.shape[0] - 2]), x.tensor_split(3), x.split(x.shape[0] // 2 + 1)

    assert_exports(program, ramp(8, 2), dynamic=[[0]], more=[(ramp(11, 2),), (ramp(6, 2),)])


def test_nodes_name_their_module_and_line():
    class Block(torch.nn.Module):
        def forward(self, x):
            return x.tanh()

    (node,) = assert_exports(torch.nn.Sequential(torch.nn.Identity(), Block()), ramp(2)).model.graph
    origin = Origin.of(node)
    assert (origin.op, origin.module) == ("aten.tanh.default", "1")
    assert origin.source.endswith("return x.tanh()")
    assert not origin.source.startswith("/")
