import numpy as np
import onnx_ir as ir
import pytest
import torch

from exporter.errors import InvalidInputError, UnsupportedError
from exporter.graph.origin import Origin
from exporter.runtime.runner import Runner
from exporter.targets.table import target_named
from tests.exporter.graphs import ORIGIN, apply, constant, graph_of, model_of, one_node, op_types, placeholder
from tests.exporter.passes.running import legalize

T = ir.DataType
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
ALL = [torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64]


def run(model, *tensors):
    result = Runner(model, "cpu")(*tensors)
    return result[0] if isinstance(result, (tuple, list)) else result


def sample(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return (torch.randn(6, 6, generator=generator, dtype=torch.float64) * 4).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(low, high, (6, 6), generator=generator).to(dtype)


# op, arity, eager, dtypes, constant inputs, attributes
CASES = [
    ("Add", 2, torch.add, ALL, (), {}),
    ("Mul", 2, torch.mul, ALL, (), {}),
    ("Max", 2, torch.maximum, ALL, (), {}),
    ("Less", 2, torch.lt, ALL, (), {}),
    ("Sum", 2, torch.add, ALL, (), {}),
    ("Neg", 1, torch.neg, ALL[1:], (), {}),
    ("Relu", 1, torch.relu, ALL[1:], (), {}),
    ("Floor", 1, torch.floor, ALL[1:], (), {}),
    ("IsNaN", 1, torch.isnan, ALL, (), {}),
    ("BitwiseNot", 1, torch.bitwise_not, ALL[:6], (), {}),
    ("MatMul", 2, torch.matmul, INTEGERS, (), {}),
    ("Gemm", 3, lambda a, b, c: 2 * (a @ b.T) + c, INTEGERS, (), {"transB": 1, "alpha": 2.0}),
    ("Trilu", 1, torch.triu, ALL, (), {}),
    ("NonZero", 1, lambda x: x.nonzero().T, ALL, (), {}),
    ("Tile", 1, lambda x: x.repeat(2, 1), ALL, ([2, 1],), {}),
    ("Pad", 1, lambda x: torch.nn.functional.pad(x, (1, 0)), ALL, ([0, 1, 0, 0],), {}),
    ("ReduceMax", 1, lambda x: x.amax(1, keepdim=True), ALL, ([1],), {}),
    ("ArgMax", 1, lambda x: x.argmax(0, keepdim=True), ALL[1:], (), {}),
    ("CumSum", 1, lambda x: x.cumsum(0, dtype=x.dtype), INTEGERS, (0,), {}),
]


@pytest.mark.parametrize(
    ("op", "arity", "eager", "dtypes", "constants", "attributes"), CASES, ids=[c[0] for c in CASES]
)
@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_any_dtype_runs_exactly_as_in_eager(op, arity, eager, dtypes, constants, attributes, target):
    for dtype in dtypes:
        tensors = [sample(dtype, seed) for seed in range(arity)]
        expected = eager(*tensors)
        model = one_node(op, tensors, expected.dtype, *constants, **attributes)
        assert legalize(model, target) == []
        torch.testing.assert_close(run(model, *tensors), expected, rtol=0, atol=0, msg=lambda m, d=dtype: f"{d}: {m}")


@pytest.mark.parametrize("dtype", [*ALL, torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2])
def test_where_moves_any_dtype(dtype):
    mask = sample(torch.bool, 2)
    x, y = (sample(torch.int64 if "uint" in str(dtype) else dtype, seed).to(dtype) for seed in range(2))
    if dtype.is_floating_point:
        x[mask.nonzero()[0].unbind()] = torch.inf
    model = one_node("Where", [mask, x, y], dtype)
    assert legalize(model, "portable") == []
    bits = [tensor.view(torch.uint8).view(6, 6, -1) for tensor in (run(model, mask, x, y), x, y)]
    assert torch.equal(bits[0], torch.where(mask[..., None], bits[1], bits[2]))


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_signed_shifts_keep_the_sign(dtype):
    x, count = sample(dtype, 0), torch.arange(6).to(dtype)
    for direction, expected in [("LEFT", x << count), ("RIGHT", x >> count)]:
        model = one_node("BitShift", [x, count], dtype, direction=direction)
        legalize(model, "portable")
        assert torch.equal(run(model, x, count), expected)


def test_uint64_is_ordered_as_unsigned():
    x = torch.tensor([[3, 2**63 + 1, 2**63 - 1]], dtype=torch.uint64)
    model = one_node("ArgMax", [x], torch.int64, axis=1)
    assert legalize(model, "portable") == []
    assert run(model, x).item() == 1


@pytest.mark.parametrize(
    ("op", "dtype", "expected"), [("Relu", torch.int64, [2**31, 7] * 4), ("ReduceMax", torch.uint32, [2**31])]
)
def test_casts_and_rewrites_avoid_the_kernels_that_misorder_int64(op, dtype, expected):
    x = torch.tensor([2**31, 7] * 4, dtype=dtype)
    model = one_node(op, [x], dtype)
    assert legalize(model, "portable") == []
    assert run(model, x).tolist() == expected


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_after_each_op(dtype):
    kind = T.FLOAT16 if dtype == torch.float16 else T.BFLOAT16
    x, big = placeholder("x", kind, [2]), placeholder("big", kind, [2])
    model = model_of([x, big], [apply("Sub", [apply("Add", [x, big], kind, "sum"), big], kind)])
    legalize(model, "portable")
    tensors = torch.tensor([0.3, 1.0], dtype=dtype), torch.tensor([4096.0, 8192.0], dtype=dtype)
    assert run(model, *tensors).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bool, *HALVES])
def test_scatter_reductions_avoid_kernels_that_fail_when_run(dtype):
    x, index, updates = sample(dtype, 0), torch.tensor([[1, 0, 2, 3, 5, 4]]), sample(dtype, 1)[:1]
    model = one_node("ScatterElements", [x, index, updates], dtype, reduction="add")
    legalize(model, "portable")
    assert torch.equal(run(model, x, index, updates), x.scatter_add(0, index, updates))


def test_weights_stay_narrow_and_are_cast_once():
    x, weight = placeholder("x", T.FLOAT16, [4, 4]), constant("weight", np.ones((4, 4), np.float16))
    model = model_of([x], [apply("MatMul", [apply("MatMul", [x, weight], T.FLOAT16, "h"), weight], T.FLOAT16)])
    legalize(model, "portable")
    assert [value.dtype for value in model.graph.initializers.values()] == [T.FLOAT16]
    assert len(weight.uses()) == 1
    assert [(value.name, value.dtype) for value in model.graph.outputs] == [("y", T.FLOAT16)]
    assert {Origin.of(node) for node in model.graph} == {ORIGIN}


def test_a_chain_of_moves_is_cast_at_its_ends_only():
    x = placeholder("x", T.INT16, [4, 4])
    model = model_of([x], [apply("Trilu", [apply("Max", [x, x], T.INT16, "h")], T.INT16)])
    legalize(model, "cpu")
    assert op_types(model) == ["Cast", "Max", "Trilu", "Cast"]


def test_cuda_keeps_halves():
    model = one_node("Add", [sample(torch.bfloat16, 0)] * 2, torch.bfloat16)
    legalize(model, "cuda")
    assert op_types(model) == ["Add"]


def test_subgraphs_do_not_share_their_casts():
    condition, x = placeholder("condition", T.BOOL, []), placeholder("x", T.BFLOAT16, [6, 6])
    then, otherwise = (graph_of([], [apply(op, [x], T.BFLOAT16, op)]) for op in ("Neg", "Abs"))
    chosen = apply("If", [condition], T.BFLOAT16, "chosen", then_branch=then, else_branch=otherwise)
    model = model_of([condition, x], [apply("Add", [chosen, x], T.BFLOAT16)])
    legalize(model, "portable")
    tensor = sample(torch.bfloat16, 0)
    assert torch.equal(run(model, torch.tensor(False), tensor), tensor.abs() + tensor)


def test_untyped_values_take_the_dtype_that_their_op_implies():
    x = placeholder("x", T.BFLOAT16, [6, 6])
    inner = apply("Neg", [x], T.BFLOAT16, "inner")
    inner.type = None
    model = model_of([x], [apply("Abs", [inner], T.BFLOAT16)])
    legalize(model, "portable")
    assert torch.equal(run(model, sample(torch.bfloat16, 0)), sample(torch.bfloat16, 0).abs())


def test_a_function_without_a_kernel_is_left_for_the_runtime_to_expand():
    x = sample(torch.float32, 0)
    model = one_node("HardSwish", [x], torch.float32)
    legalize(model, "portable")
    assert op_types(model) == ["HardSwish"]
    torch.testing.assert_close(run(model, x), torch.nn.functional.hardswish(x))


def test_a_node_is_refused_rather_than_run_in_a_narrower_dtype():
    model = one_node("Det", [sample(torch.float64, 0)], torch.float64)
    with pytest.raises(UnsupportedError) as refusal:
        legalize(model, "portable")
    assert all(part in str(refusal.value) for part in (ORIGIN.op, "Det on float64", "net.py:7"))


def test_an_op_without_any_kernel_is_refused_by_name():
    model = one_node("RandomUniformLike", [torch.ones(2)], torch.float32, opset=22)
    with pytest.raises(UnsupportedError, match=r"(?s)aten.example.*RandomUniformLike.*opset_version=21.*net.py:7"):
        legalize(model, "portable")


def test_an_unknown_target_is_refused():
    assert target_named("portable").default_opset == 21
    with pytest.raises(InvalidInputError, match="'gpu'"):
        target_named("gpu")


@pytest.mark.parametrize(
    ("op", "eager", "operand"),
    [
        ("Add", torch.add, 1e-100),
        ("Sub", torch.sub, 1e-100),
        ("Mul", torch.mul, 1 + 1e-9),
        ("Div", torch.div, 1 - 1e-9),
    ],
)
def test_float64_arithmetic_that_float32_would_not_notice_survives_loading(op, eager, operand):
    x = placeholder("x", T.DOUBLE, [2])
    model = model_of([x], [apply("Neg", [apply(op, [x, constant("c", operand)], T.DOUBLE, "h")], T.DOUBLE)])
    legalize(model, "portable")
    tensor = torch.tensor([0.0, 3.0], dtype=torch.float64)
    assert torch.equal(run(model, tensor), -eager(tensor, operand))
