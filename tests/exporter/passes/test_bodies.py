"""The passes inside If and Loop, and around run-time checks."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from onnxscript import opset23 as op

import exporter
from exporter.graph.rewriting import apply_rules, rule
from exporter.lowering.assembly import assemble
from exporter.targets.table import TARGETS
from onnx_ops.core.building import constant
from onnx_ops.core.control import branch, loop
from onnx_ops.core.recorder import Recorder
from tests.exporter.graphs import op_types
from tests.exporter.passes.running import with_passes

T = ir.DataType
X = np.array([1, -2, 3], np.float32)


def recorded(function):
    with Recorder(21).recording() as recorder:
        x = recorder.new_value(T.FLOAT, ir.Shape(["n"]))
        outputs = [op.Identity(result).shaped(result.dims) for result in function(x)]
    x.name = "x"
    return assemble(recorder, [x], outputs)


def compiled(function, target="portable"):
    model = recorded(function)
    with_passes(model, target)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def run(model, x):
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    return [result.tolist() for result in session.run(None, {"x": x})]


def is_long(x):
    return x.size(0) > 2


def require(condition, text):
    """0, or an error."""
    check = op.Gather(constant([0], T.INT64), op.Not(condition).to(T.INT64))
    check.producer().name = f"requires {text}"
    return check


def checks(model):
    return [node for node in model.graph.all_nodes() if node.name.startswith("requires ")]


@pytest.mark.parametrize("target", TARGETS)
def test_a_branch_may_return_an_outer_value_a_constant_or_one_value_twice(target):
    def program(x):
        outer = -x
        return branch(is_long(x), lambda: [outer * 1, constant([2.0], T.FLOAT) * 3], lambda: [abs(x), abs(x)])

    model = compiled(program, target)
    assert run(model, X) == [[-1, 2, -3], [6]]
    assert run(model, X[:2]) == [[1, 2], [1, 2]]


def test_a_repeat_merges_with_the_outer_graph_and_never_with_another_branch():
    def program(x):
        outer = -x
        (inner,) = branch(is_long(x), lambda: [-x + abs(x)], lambda: [abs(x) * 2])
        return [inner + outer + abs(x)]

    model = compiled(program)
    assert (op_types(model).count("Neg"), op_types(model).count("Abs")) == (1, 3)
    assert run(model, X) == [[0, 8, 0]]


@pytest.mark.parametrize("target", TARGETS)
def test_casts_for_a_missing_kernel_stay_in_their_branch(target):
    def program(x):
        small = x.to(T.INT16)
        (inner,) = branch(is_long(x), lambda: [op.CumSum(small, 0)], lambda: [op.CumSum(small, 0, reverse=1)])
        return [inner + op.CumSum(small, 0)]

    model = compiled(program, target)
    assert (run(model, X), run(model, X[:2])) == ([[2, -2, 4]], [[0, -3]])


def test_an_unread_result_of_a_branch_goes_with_all_that_it_needs():
    def program(x):
        outer = op.Sin(x)
        return branch(is_long(x), lambda: [op.Cos(outer), x + 1], lambda: [outer, x + 2])[1:]

    model = compiled(program)
    assert not {"Sin", "Cos"} & set(op_types(model))
    assert run(model, X) == [[2, -1, 4]]


def test_a_loop_keeps_just_the_state_that_a_read_result_needs():
    def program(x):
        def step(index, idle, step, total):
            (more,) = branch(index > 0, lambda: [total + step], lambda: [total])
            return [op.Cos(idle), step * 2, more, op.Exp(total), -total]

        results = loop(3, [op.Sin(x), x, x], step)
        return results[2], results[4]

    model = compiled(program)
    assert not {"Sin", "Cos", "Exp"} & set(op_types(model))
    assert run(model, X[:1]) == [[7], [[-1], [-1], [-3]]]


@pytest.mark.parametrize("target", TARGETS)
def test_a_check_keeps_its_name_and_stays_tied_to_the_output(target):
    def program(x):
        first, second = (require(is_long(x), f"n > 2 in {place}") for place in "ab")
        return [op.Reshape(-x, op.Shape(x) + first + second).shaped_like(x)]

    model = compiled(program, target)
    assert [node.name for node in checks(model)] == ["requires n > 2 in a", "requires n > 2 in b"]
    assert model.graph.outputs[0].producer().op_type == "Reshape"
    assert all(node.outputs[0].uses() for node in checks(model))
    assert run(model, X) == [[-1, 2, -3]]
    with pytest.raises(Exception, match="requires n > 2"):
        run(model, X[:2])


def test_a_check_goes_only_if_its_condition_is_known_to_hold():
    def program(holds):
        return lambda x: [op.Reshape(-x, op.Shape(x) + require(constant(holds, T.BOOL), "it")).shaped_like(x)]

    assert "Gather" not in op_types(compiled(program(True)))
    assert len(checks(compiled(program(False)))) == 1


def test_a_branch_with_a_check_stays_though_nothing_reads_it():
    def program(x):
        branch(is_long(x), lambda: [require(x.size(0) < 9, "n < 9")], lambda: [constant(0, T.INT64)])
        return [-x]

    assert len(checks(compiled(program))) == 1


def test_every_rule_for_an_op_gets_its_turn_in_order():
    tried = []

    def noting(name, *ops):
        return rule(*ops)(lambda build, node, *inputs: tried.append((name, node.op_type)))

    apply_rules(recorded(lambda x: [-x]), [noting("first", "Neg"), noting("any"), noting("last", "Neg", "Abs")])
    assert tried == [("first", "Neg"), ("any", "Neg"), ("last", "Neg"), ("any", "Identity")]


def test_a_size_from_outside_costs_a_body_no_copy(real_placements, tmp_path):
    def program(x):
        twice = x.size(0) * 2

        def step(index, total):
            (inner,) = branch(is_long(x), lambda: [op.Expand(op.ReduceSum(total), [twice + 1])], lambda: [total])
            return [op.Slice(inner, [0], [twice // 2]) / twice.to(T.FLOAT)]

        return loop(2, [x], step)

    model = compiled(program, "cuda")
    ir.save(model, tmp_path / "model.onnx")
    assert exporter.placement(model).copies == 0
    assert [result["copies"] for result in real_placements([tmp_path / "model.onnx"]).values()] == [0]
    assert run(model, X * 18) == [[3, 3, 3]]


@pytest.mark.parametrize("target", ["cuda", "portable"])
def test_bounds_made_from_the_iteration_number_stay_on_the_host(dry_run, tmp_path, target):
    def program(x):
        def step(index, total):
            return [total + op.ReduceSum(op.Slice(x, [index], [index * 2 + 1])) + op.Gather(x, index)]

        return loop(x.size(0), [x], step)

    model = compiled(program, target)
    ir.save(model, tmp_path / "model.onnx")
    outcome = dry_run(tmp_path / "model.onnx", {"x": torch.from_numpy(X)})
    assert (outcome.fault, outcome.read_device) == ("", False)
    assert run(model, X) == [[8, 5, 10]]
