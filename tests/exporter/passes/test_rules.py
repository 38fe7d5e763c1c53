import math

import pytest
import torch
import torch.nn.functional as F

import exporter
from models import zoo
from tests.support import assert_exports, op_counts, ramp


def spelled_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def test_gelu_is_recognised_by_its_constants():
    exported = assert_exports(lambda x: (spelled_gelu(x), spelled_gelu(x + 1, 0.05)), ramp(9) - 5)
    assert (op_counts(exported)["Gelu"], op_counts(exported)["Tanh"]) == (1, 1)


def test_neutral_operands_go_but_a_float_zero_stays():
    exported = assert_exports(lambda x, n: (x * 1 / 1 * 2, (n + 0) * 3, x + 0), ramp(3), ramp(3).long(), optimize=True)
    assert op_counts(exported) == {"Mul": 2, "Add": 1}


def test_unsqueezes_merge():
    exported = assert_exports(lambda x: x.unsqueeze(0).unsqueeze(-1).unsqueeze(2), ramp(2, 3), dynamic=[[0, 1]])
    assert op_counts(exported) == {"Unsqueeze": 1}


def test_a_reshape_that_keeps_its_dynamic_axes_computes_no_sizes():
    def split(x):
        return x.reshape(*x.shape[:2], 2, 3)

    exported = assert_exports(split, ramp(2, 4, 6), dynamic=[[0, 1]], more=[(ramp(3, 1, 6),), (ramp(2, 0, 6),)])
    assert op_counts(exported) == {"Reshape": 1}


@pytest.mark.parametrize(("first_row", "op"), [(0, "Gather"), (1, "GatherND")])
def test_indexing_every_row_is_a_gather(first_row, op):
    def pick(x):
        return x[torch.arange(first_row, x.shape[0])[:, None, None], torch.arange(1, x.shape[1])[None, None]]

    assert op_counts(assert_exports(pick, ramp(3, 4), dynamic=[[0, 1]], more=[(ramp(5, 6),)]))[op] == 1


@pytest.mark.parametrize(("bound", "masks"), [(0, 0), (1, 1)])
def test_a_mask_that_hides_nothing_is_dropped(bound, masks):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, (torch.arange(x.shape[2]) >= bound)[None].expand(x.shape[2], -1))

    def attend_by_rows(x):
        return F.scaled_dot_product_attention(x, x, x, torch.arange(x.shape[2])[:, None] >= bound)

    x = ramp(1, 2, 3, 4).sin()
    assert_exports(attend, x, dynamic=[[2]])
    assert op_counts(assert_exports(attend_by_rows, x, dynamic=[[2]]))["Add"] == masks


# With 75% of the nodes that torch.onnx.export 2.14 makes for one more layer.
@pytest.mark.parametrize(("name", "most"), [("minilm", 31), ("smollm2", 53)])
def test_nodes_per_layer(name, most):
    def nodes(layers):
        example = zoo.load(name, tiny=True, num_hidden_layers=layers)
        return len(exporter.export(example.model, kwargs=example.kwargs, verify=False).model.graph)

    assert nodes(2) - nodes(1) <= most
