"""Each program gives eager's results on the CPU provider, and CUDA's host code accepts it at the same inputs."""

import math

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.runtime.session import Session
from tests.support import assert_exports, op_counts, ramp

TARGETS = ["cuda", "portable"]


@pytest.fixture
def assert_runs(dry_run, tmp_path):
    def check(function, *args, more=(), on_cpu=True, dynamic=None, **options):
        path = tmp_path / "model.onnx"
        if on_cpu:
            exported = assert_exports(function, *args, more=more, dynamic=dynamic, f=path, **options)
        else:
            exported = exporter.export(function, args, path, dynamic_shapes=dynamic, verify=False, **options)
        names = [value.name for value in exported.model.graph.inputs]
        outcome = dry_run(path, *(dict(zip(names, inputs, strict=True)) for inputs in (args, *more)))
        assert outcome.fault == ""
        assert [one.reason for one in exporter.placement(path).findings if one.kind == "limit"] == []
        return exported, outcome

    return check


def attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(*(one.transpose(1, 2) for one in (q, k, v)), mask, **options)


def attention_inputs(dtype, heads, width, batch, queries, keys):
    q, k, v = (torch.randn(batch, length, heads, width).to(dtype) for length in (queries, keys, keys))
    return q, k, v, torch.rand(batch, 1, 1, keys) < 0.7


LENGTHS = [{0: "batch", 1: "queries"}, *[{0: "batch", 1: "keys"}] * 2, {0: "batch", 3: "keys"}]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_masked_attention_at_any_pair_of_lengths(assert_runs, dtype):
    sizes = [(2, 4, 8), (2, 64, 77), (1, 16, 317), (1, 1, 5), (1, 16, 13_001)]
    first, *more = (attention_inputs(dtype, 8, 40, *size) for size in sizes)
    exported, _ = assert_runs(attend, *first, dynamic=LENGTHS, more=more, target="cuda")
    assert (op_counts(exported)["MultiHeadAttention"], op_counts(exported)["If"]) == (1, 0)


@pytest.mark.parametrize(
    ("dtype", "heads", "width"), [(torch.bfloat16, 17, 128), (torch.float32, 33, 128), (torch.float16, 30, 35)]
)
def test_wide_attention(assert_runs, dtype, heads, width):
    first, other = (attention_inputs(dtype, heads, width, 2, length, 7) for length in (3, 7))
    assert_runs(attend, *first, dynamic=LENGTHS, more=[other], target="cuda", on_cpu=dtype != torch.bfloat16)


def test_a_scale_of_its_own_goes_into_the_query(assert_runs):
    inputs = attention_inputs(torch.float16, 8, 40, 2, 9, 5)[:3]
    exported, _ = assert_runs(lambda *qkv: attend(*qkv, scale=0.5), *inputs, target="cuda")
    (fused,) = (node for node in exported.model.graph if node.op_type == "MultiHeadAttention")
    assert "scale" not in fused.attributes


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_attention_in_70_000_windows_or_none(assert_runs, is_dynamic):
    def windowed(x, bias):
        windows = x.reshape(-1, 2, 1, 4)
        return attend(windows, windows, windows, bias), attend(windows, windows, windows, is_causal=True)

    huge, small, empty = ((torch.randn(count, 8), torch.randn(2, 2)) for count in (70_000, 3, 0))
    options = {"dynamic": [[0], None], "more": [huge, empty]} if is_dynamic else {}
    exported, _ = assert_runs(windowed, *(small if is_dynamic else huge), target="cuda", **options)
    assert op_counts(exported)["MultiHeadAttention"] == 2 * is_dynamic


@pytest.mark.parametrize("is_causal", [True, False])
def test_grouped_attention_in_a_huge_batch_or_an_empty_one(assert_runs, is_causal):
    def grouped(q, k, v, mask):
        return attend(q, k[:, :, :2], v[:, :, :2], None if is_causal else mask, is_causal=is_causal, enable_gqa=True)

    first, *more = (attention_inputs(torch.float16, 4, 8, batch, 2, 2) for batch in (3, 65_536, 0))
    lengths = [*[{0: "batch", 1: "length"}] * 3, {0: "batch", 3: "length"}]
    exported, _ = assert_runs(grouped, *first, dynamic=lengths, more=more, target="cuda")
    assert op_counts(exported)["GroupQueryAttention"] == 1


@pytest.mark.parametrize("target", TARGETS)
def test_reductions_and_selections_of_nothing(assert_runs, target):
    def program(x):
        return x.sum(0), x.prod(), x.mean((0, 1)), (x > 0).any(), x.norm(dim=0), x.masked_select(x > 0), x[x > 99].sum()

    assert_runs(program, ramp(2, 3), dynamic=[[0]], more=[(ramp(0, 3),)], target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_triangles_of_nothing(assert_runs, target):
    more = [(ramp(0, 3, 4),), (ramp(2, 3, 0),)]
    assert_runs(lambda x: (x.tril(1), x.triu(-1)), ramp(2, 3, 4), dynamic=[[0, 2]], more=more, target=target)


MANY_AXES = {
    "patches": lambda x: x.permute(0, 1, 4, 7, 5, 8, 3, 2, 6, 9),
    "reversal": lambda x: x.permute(*range(9, -1, -1)),
    "broadcast": lambda x: (x + x[:1, :, :1, :, :1, :, :1], x * 2, x - x[0, 0], x / x[:, :1, :1]),
    "where": lambda x: torch.where(x[:, :1, :, :1] > 500, x, x[:1]),
    "expand": lambda x: x[:1, :, :1, :, :1, :, :1, :, :1].expand_as(x) + 0,
    "pad": lambda x: F.pad(x, (1, 2, 0, 0, -1, 1), value=3),
    "sort": lambda x: (*x.sin().sort(4), *x.topk(1, 0), x.argmax(3), x.argmin(-1, keepdim=True)),
    "nonzero": lambda x: (x % 7 == 0).nonzero(),
    "reduce": lambda x: (x.sum((0, 2, 5)), x.amax((1, 3), keepdim=True), x.mean(), x.square().sum(0), x.logsumexp(2)),
    "softmax": lambda x: (x.sin().softmax(2), x.sin().log_softmax(-1), x.cumsum(3)),
    "slice": lambda x: (x[:, 1:, ..., ::2], x.flip(0, 4), x.roll(1, 3), *x.split(1, 5), torch.cat([x, x], 2)),
    "tile": lambda x: x.repeat(2, 1, 1, 1, 2, 1, 1, 1, 1, 1),
    "index": lambda x: (
        x.gather(2, (i := x[:, :1].long() % 2)),
        x.scatter_add(1, i, x),
        x.index_select(4, i.flatten()[:3]),
    ),
    "coordinates": lambda x: (x[:, (i := torch.tensor([0, -1])), :, i], x.index_put((i, i), torch.tensor(7.0))),
    "norms": lambda x: (F.batch_norm(x, torch.zeros(2), torch.ones(2)), F.layer_norm(x, [3]), F.group_norm(x, 1)),
    "matrices": lambda x: (x @ x.mT, x.tril(), torch.kron(x[0, 0, 0, 0, 0], x[1, 1, 1, 1, 1])),
}


@pytest.mark.parametrize("name", MANY_AXES)
@pytest.mark.parametrize(
    ("target", "dynamic"), [pytest.param("cuda", None, marks=pytest.mark.sweep), ("portable", [[0]])]
)
def test_ten_axes(assert_runs, name, target, dynamic):
    more = [(ramp(3, *[2] * 8, 3),)] if dynamic else []
    assert_runs(MANY_AXES[name], ramp(*[2] * 9, 3), dynamic=dynamic, more=more, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32, torch.float8_e5m2])
def test_casts_to_and_from_float8(assert_runs, dtype, target):
    def program(w, x, y, z):
        direct, through = w.to(torch.float8_e4m3fn), x.float().to(torch.float8_e4m3fn)
        return direct.to(dtype), through.float().to(dtype), y.to(torch.float8_e5m2fnuz), z.to(torch.float8_e5m2)

    assert_runs(program, *(ramp(4).to(dtype) for _ in range(4)), target=target)


def test_a_negative_float_wraps_to_a_byte():
    exported = assert_exports(lambda x: x.byte(), torch.tensor([-1.0, -200.5, 300.0]))
    assert [node.outputs[0].dtype.name for node in exported.model.graph] == ["INT32", "UINT8"]


def hard_row(dtype, length=300):
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    hard = [info.min, info.max, 0, 1, 2]
    if dtype.is_floating_point:
        hard += [math.nan, math.inf, -math.inf, -0.0, info.tiny * info.eps, 1 + info.eps, -1, info.eps - 1]
    else:
        hard += [info.min + 1, info.max - 1]
    return torch.tensor(hard, dtype=dtype)[torch.randint(len(hard), (length, 2))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64])
def test_topk_sees_only_finite_keys_and_no_tie_that_matters(assert_runs, dtype):
    def program(x):
        return [x.sort(dim=0, stable=True, descending=descending) for descending in (False, True)], x.argmax(0)

    x = hard_row(dtype)
    exported, _ = assert_runs(program, x, dynamic=[[0]], more=[(hard_row(dtype, 3),)], target="cuda", tolerance=0)
    graph = exported.model.graph
    sorts = [node for node in graph if node.op_type == "TopK" and node.outputs[1].uses()]
    graph.outputs.extend(node.inputs[0] for node in sorts if not node.inputs[0].is_graph_output())
    keys = Session(exported.model, "cpu").run({graph.inputs[0].name: x})
    for node in sorts:
        column = keys[node.inputs[0].name][:, 0]
        info = torch.finfo(column.dtype) if column.is_floating_point() else torch.iinfo(column.dtype)
        assert ((column > info.min) & (column < info.max)).all()
        assert node.outputs[0].uses() or len(column.unique()) == len(column)  # a first pass, for the values


@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
def test_no_scatter_that_retries_ever_holds_nan(reduce):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 2.0, -3.0])
    start, first, second = torch.cartesian_prod(special, special, special).T.contiguous()
    index, source = torch.arange(len(start)).repeat(2), torch.cat([first, second])

    def program(start, index, source):
        result = start.scatter_reduce(0, index, source, reduce)
        return result, 1 / result if reduce == "prod" else result

    model = assert_exports(program, start, index, source).model
    (retrying,) = (
        n for n in model.graph if n.op_type == "ScatterElements" and n.attributes["reduction"].value != "add"
    )
    feeds = dict(zip((value.name for value in model.graph.inputs), (start, index, source), strict=True))
    model.graph.outputs.append(retrying.inputs[0] if reduce != "prod" else retrying.outputs[0])
    assert not Session(model, "cpu").run(feeds)[model.graph.outputs[-1].name].isnan().any()


DUPLICATES = {
    "index_put": lambda x, i, v: x.index_put((i,), v),
    "two indices": lambda x, i, v: x.index_put((i, i), v[:, 0]),
    "later axis": lambda x, i, v: x.index_copy(1, i, v.T),
    "scatter": lambda x, i, v: x.scatter(0, i[:, None].expand(-1, 3), v),
    "put": lambda x, i, v: x.put(i, v[:, 0]),
}


@pytest.mark.parametrize("name", DUPLICATES)
def test_the_last_write_to_a_place_wins_in_any_order(assert_runs, name):
    x, index, values = torch.zeros(3, 3), torch.tensor([2, 0, 2, 2, 0]), ramp(5, 3)
    model = assert_runs(DUPLICATES[name], x, index, values, target="cuda")[0].model
    scatter = [node for node in model.graph if node.op_type.startswith("Scatter")][-1]
    model.graph.outputs.append(scatter.inputs[2])
    feeds = dict(zip((value.name for value in model.graph.inputs), (x, index, values), strict=True))
    result, written = Session(model, "cpu").run(feeds).values()
    assert set(written.flatten().tolist()) <= set(result.flatten().tolist())


@pytest.mark.parametrize("target", TARGETS)
def test_a_position_past_its_table_raises_on_cuda_too(assert_runs, dry_run, tmp_path, target):
    table = torch.nn.Embedding(6, 40)

    def program(x, past):
        return x + table((torch.arange(x.shape[0]) + past.shape[0])[None] + 1)

    options = {"dynamic": [[0], [0]], "more": [(ramp(2, 40), ramp(3)), (ramp(0, 40), ramp(9))], "target": target}
    exported, _ = assert_runs(program, ramp(2, 40), ramp(2), **options)
    assert exporter.placement(exported.model).copies == 0
    assert "requires positions below 5," in dry_run(tmp_path / "model.onnx", {"x": ramp(3, 40), "past": ramp(3)}).fault


def test_batch_norm_and_unfused_attention_of_no_rows(assert_runs):
    mean, variance, scale, shift = ramp(4, 3)

    def program(x, bias):
        tokens = F.batch_norm(x, mean, variance, scale, shift, eps=0.1)[..., None]
        return tokens, F.scaled_dot_product_attention(tokens, tokens, tokens, bias)

    more = [(ramp(0, 3), ramp(3, 3))]
    assert_runs(program, ramp(2, 3), ramp(3, 3), dynamic=[[0], None], more=more, target="cuda")


@pytest.mark.parametrize("target", TARGETS)
def test_a_scan_of_any_length_never_waits_for_the_device(assert_runs, target):
    more = [(ramp(length).cos() + 1,) for length in (0, 1, 2, 4, 5, 8, 9)]
    _, outcome = assert_runs(lambda x: x.cumprod(0), ramp(3), dynamic=[[0]], more=more, target=target)
    assert not outcome.read_device
