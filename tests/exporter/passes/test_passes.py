import torch
from torch import nn

import exporter
from tests.support import assert_exports, op_counts, ramp


def stored_bytes(exported):
    return sum(value.const_value.nbytes for value in exported.model.graph.initializers.values())


def test_repeats_merge_but_zeros_of_both_signs_do_not():
    def program(x):
        return x.sin() + x.sin(), 1 / (x * 0.0), 1 / (x * -0.0)

    assert op_counts(assert_exports(program, ramp(3)))["Sin"] == 1


def test_random_ops_do_not_merge():
    exported = exporter.export(lambda x: torch.rand_like(x) - torch.rand_like(x), (ramp(50),), verify=False)
    assert exported(ramp(50)).any()


def test_constants_fold():
    assert op_counts(assert_exports(lambda x: x + (torch.arange(6).view(2, 3).t() * 2 - 1), ramp(3, 2))) == {"Add": 1}


def test_folding_does_not_grow_the_file():
    assert stored_bytes(assert_exports(lambda x: x + torch.arange(900)[:, None] * torch.arange(900), ramp(1))) < 20_000


def test_a_weight_is_stored_transposed_once_however_often_it_is_used():
    layer = nn.Linear(64, 64, bias=False)
    exported = assert_exports(lambda x: layer(layer(x)), torch.randn(2, 3, 64))
    assert op_counts(exported) == {"MatMul": 2}
    assert stored_bytes(exported) == layer.weight.nbytes


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100, bias=False))
    model[1].weight = model[0].weight
    assert stored_bytes(assert_exports(model, torch.tensor([[1, 5]]))) == model[0].weight.nbytes


def normed(conv):
    norm = nn.BatchNorm2d(4)
    with torch.no_grad():
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            tensor.uniform_(0.5, 2)
    return nn.Sequential(conv, norm).eval()


def test_batch_norm_folds_into_a_convolution():
    model = nn.Sequential(normed(nn.Conv2d(2, 4, 3)), normed(nn.Conv2d(4, 4, 1, groups=2, bias=False)))
    before = model[0][0].weight.clone()
    assert op_counts(assert_exports(model, torch.randn(2, 2, 5, 5))) == {"Conv": 2}
    assert torch.equal(model[0][0].weight, before)


def test_batch_norm_stays_when_the_convolution_has_another_reader():
    conv, norm = normed(nn.Conv2d(2, 4, 3))
    assert (
        op_counts(assert_exports(lambda x: norm(y := conv(x)) + y, torch.randn(2, 2, 5, 5)))["BatchNormalization"] == 1
    )


def test_round_trips_vanish_but_a_lossy_cast_stays():
    assert op_counts(assert_exports(lambda x: x.t().t().view(-1).view(2, 3).double().float().neg(), ramp(2, 3))) == {
        "Neg": 1
    }
    assert_exports(lambda x: (x.int().float(), x.long().to(torch.int8).long()), ramp(3) * 100.5)
