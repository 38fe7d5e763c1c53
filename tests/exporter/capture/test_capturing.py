import collections
import dataclasses
import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import exporter
from exporter.graph.origin import Origin
from tests.support import assert_exports, assert_same, ramp


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    scale: float


Pair = collections.namedtuple("Pair", ["low", "high"])


def names(values):
    return [value.name for value in values]


def test_nested_arguments_and_results():
    def program(batch, pair, nothing, *, options):
        return {
            "sum": batch.values * batch.scale + options["shift"],
            "rest": [pair.high - pair.low, nothing, "text", 3],
        }

    args, kwargs = (Batch(ramp(2), 0.5), Pair(ramp(3), ramp(3) * 2), None), {"options": {"shift": ramp(1)}}
    shapes = {"batch": {"values": {0: "n"}}}
    exported = exporter.export(program, args, kwargs=kwargs, dynamic_shapes=shapes)
    assert names(exported.model.graph.inputs) == ["batch_values", "pair_0", "pair_1", "options_shift"]
    assert names(exported.model.graph.outputs) == ["sum", "rest_0", "rest_3"]
    args = (Batch(ramp(5), 0.5), *args[1:])
    assert_same(exported(*args, **kwargs), program(*args, **kwargs))


def test_a_dataclass_result():
    assert exporter.export(lambda x: Batch(x + 1, 2.0), ramp(2))(ramp(2))["values"].tolist() == [2, 3]


def test_outputs_that_are_inputs_weights_or_repeats():
    layer = nn.Linear(2, 2)
    assert_exports(lambda x: (x, layer.weight, (y := x + 1), y, torch.ones(2)), ramp(2), verify=True)


def test_a_model_without_inputs():
    assert_exports(lambda: torch.arange(3) * 2, verify=True)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, shift):
        self.calls += 1
        y = self.layer(x)
        y[:, 0].add_(shift)
        return y.t().reshape(-1) * self.calls


@pytest.mark.parametrize("form", ["as captured", "saved", "functionalized"])
def test_an_exported_program_keeps_its_axes_state_and_lines(form):
    model, kwargs = Counting().eval(), {"shift": ramp(1)}
    program = torch.export.export(model, (ramp(2, 3),), kwargs, dynamic_shapes={"x": {0: Dim("n")}, "shift": None})
    if form == "functionalized":
        program = program.run_decompositions()
    if form == "saved":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    exported = exporter.export(program)
    assert_same([exported(ramp(4, 3), **kwargs) for _ in range(2)], [model(ramp(4, 3), **kwargs) for _ in range(2)])
    origin = Origin.of(next(node for node in exported.model.graph if node.op_type == "Gemm"))
    assert origin.module == "layer"
    assert origin.source


CHECKED = """
def checked(x):
    assert (x > 0).all() and x.sum().item() > 1, f"not positive: {x.shape}"
    assert not x.isnan().any()
    assert x[x > 2].shape[0] > 1
    assert x.max()
    return x * 2

def branching(x):
    assert x.sum() > 0
    if x.mean() > 0:
        assert x.ndim
        return x * 2
    return x
"""


def test_assertions_on_values_are_guards():
    functions = {}
    exec(CHECKED, functions)  # pytest would rewrite the assertions of a function in this file
    exported = assert_exports(functions["checked"], ramp(5), dynamic=[[0]], more=[(ramp(7),)])
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(-ramp(5))
    branching = assert_exports(functions["branching"], ramp(5), more=[(ramp(5) + 1,)])
    assert any(node.name.startswith("requires ") for node in branching.model.graph)


def test_a_failed_capture_leaves_the_module_as_it_was():
    class Failing(Counting):
        def forward(self, x):
            self.calls = self.calls + 1
            self.extra = x
            raise KeyError("gone")

    model = Failing().eval()
    calls = model.calls
    with pytest.raises(exporter.CaptureError, match="KeyError"):
        exporter.export(model, (ramp(2),))
    assert model.calls is calls
    assert not hasattr(model, "extra")


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ("bert", (), "must be an nn.Module"),
        (nn.Linear, (), "must be an nn.Module"),
        (lambda x: x, (), "do not fit"),
        (lambda x: x, (torch.eye(2).to_sparse(layout=torch.sparse_csc),), "dense"),
    ],
)
def test_what_is_not_a_model_with_inputs(model, args, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(model, args)


def test_weights_without_data_are_refused():
    with pytest.raises(exporter.UnsupportedError, match="no data"):
        exporter.export(nn.Linear(2, 2, device="meta").eval(), (torch.empty(2, device="meta"),))


def test_an_export_under_inference_mode_and_autocast():
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        assert_exports(nn.Linear(3, 3), ramp(2, 3))


def test_vmap_and_grad():
    def program(x):
        return torch.vmap(lambda row: row @ row + row)(x), torch.func.grad(lambda y: (y.sin() ** 2).sum())(x)

    assert_exports(program, ramp(5, 2), dynamic=[[0]], more=[(ramp(3, 2),)])


def test_derivatives_pass_through_ops_whose_kernels_the_capture_replaces():
    def energy(y):
        return (y[1:] ** 2).sum() + y.sum(0).expand(2, 2).diagonal().sin().mean()

    assert_exports(torch.func.grad(energy), ramp(5, 2), dynamic=[[0]], more=[(ramp(3, 2),)])


def test_forces_from_autograd():
    layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 4), nn.SiLU(), nn.ReLU()).eval()

    def forces(positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = layers(positions).softmax(-1)[:, 1:].exp().mean() + positions.norm(dim=-1).sum()
            return energy.detach(), -torch.autograd.grad(energy, positions)[0]

    assert_exports(forces, ramp(5, 3) / 9, dynamic=[[0]], more=[(ramp(3, 3) / 5,)])


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_functionalized_bert_gives_eagers_loss_and_logits(as_graph):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, vocab_size=100)).eval()

    def classify(ids, mask, labels):
        return model(input_ids=ids, attention_mask=mask[:, None, None], labels=labels, return_dict=False)[:2]

    args = torch.randint(100, (2, 8)), torch.arange(8) < torch.tensor([[8], [5]]), torch.tensor([0, 1])
    functional = torch.func.functionalize(classify, remove="mutations_and_views")
    exported = exporter.export(make_fx(functional)(*args).eval() if as_graph else functional, args)
    assert "aten.view_copy.default" in {Origin.of(node).op for node in exported.model.graph}
    assert_same(exported(*args), classify(*args))


def test_a_model_may_name_its_own_node_for_an_export():
    def program(x):
        if not torch.onnx.is_in_onnx_export():
            return nn.functional.leaky_relu(x, 0.5).t()
        y = torch.onnx.ops.symbolic("LeakyRelu", (x,), {"alpha": 0.5}, dtype=x.dtype, shape=x.shape)
        return torch.onnx.ops.symbolic("Transpose", (y,), {"perm": [1, 0]}, dtype=x.dtype, shape=x.shape[::-1])

    assert_exports(program, torch.randn(2, 3), dynamic=[[0]], more=[(torch.randn(4, 3),)])
