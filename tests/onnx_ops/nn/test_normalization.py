import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_exports, op_counts


def norms(x, weight, bias):
    return (
        F.layer_norm(x, x.shape[-1:]),
        F.layer_norm(x.mT, [4], weight, bias),
        F.group_norm(x, 2, weight, bias),
        F.instance_norm(x, weight=weight),
        F.batch_norm(x, bias, weight.abs(), None, bias),
        F.batch_norm(x, None, None, weight, training=True),
        F.rms_norm(x.mT * 1e-3, [4], weight, eps=1e-6),
    )


@pytest.mark.parametrize(
    ("dtype", "parameters", "opset"),
    [(torch.float32, torch.float32, 18), (torch.float32, torch.float32, 23), (torch.float16, torch.float32, 21)],
)
def test_norms_of_a_dynamic_batch_and_length(dtype, parameters, opset):
    affine = torch.randn(2, 4, dtype=parameters).clone().unbind()
    first, second = ((torch.randn(shape, dtype=dtype), *map(torch.clone, affine)) for shape in [(2, 4, 5), (3, 4, 9)])
    assert_exports(norms, *first, dynamic=[[0, 2], None, None], more=[second], opset_version=opset)


def test_norms_and_softmax_keep_the_precision_of_float64():
    def run(x, weight, bias):
        return norms(x, weight, bias)[2:4], x.log_softmax(1), x.softmax(0), F.rms_norm(x, [5])

    assert_exports(run, *(torch.randn(shape, dtype=torch.float64) for shape in [(2, 4, 5), 4, 4]))


def test_norms_are_one_node_each():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True), nn.LayerNorm(5))
    counts = op_counts(assert_exports(model, torch.randn(2, 4, 5)))
    assert counts == {"BatchNormalization": 1, "InstanceNormalization": 1, "LayerNormalization": 1}
    assert op_counts(assert_exports(nn.RMSNorm(5), torch.randn(2, 5), opset_version=23)) == {"RMSNormalization": 1}


def test_training_updates_the_running_statistics():
    def train(x, mean, variance):
        batch = F.batch_norm(x, mean, variance, training=True, momentum=0.3)
        return batch, F.instance_norm(x, mean, variance, momentum=0.2)

    more = [(torch.randn(5, 3, 4), torch.randn(3), torch.rand(3))]
    assert_exports(train, torch.randn(2, 3, 4), torch.randn(3), torch.rand(3), dynamic=[[0], None, None], more=more)


def test_softmax_of_scalars_empty_tensors_and_hidden_rows():
    def run(x):
        return x[0, 0].softmax(0), x[:, :0].log_softmax(1), x.softmax(1), torch.ops.aten._safe_softmax(x, 1)

    assert_exports(run, torch.tensor([[1.0, -torch.inf], [-torch.inf, -torch.inf], [-torch.inf, torch.nan]]))
