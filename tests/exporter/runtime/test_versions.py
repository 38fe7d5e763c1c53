"""What a file says that it needs. `python -m models.runtime_versions` holds that against the releases themselves."""

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.runtime.versions import requirement_of
from tests.exporter.decoders import decoder, export_step
from tests.support import assert_exports


def release_of(exported):
    needed = requirement_of(exported.model)
    assert needed is None or str(needed) in exported.report.notes
    return needed and needed.release


@pytest.mark.parametrize(("window", "release"), [(None, None), (5, (1, 25))])
def test_a_sliding_window_is_barred_from_releases_that_count_it_otherwise(window, release):
    model = decoder("mistral", sliding_window=window, num_hidden_layers=1)
    exported = export_step(model, target="cpu", serving=True, verify=False)
    (attention,) = (node for node in exported.model_proto.graph.node if node.op_type == "GroupQueryAttention")
    assert ("k_quant_type" in {attribute.name for attribute in attention.attribute}) == bool(window)
    assert release_of(exported) == release


@pytest.mark.parametrize(("rows", "inputs", "release"), [(1, 6, None), (2, 9, (1, 22))])
def test_a_mask_for_each_row_is_barred_from_the_release_that_misreads_it(rows, inputs, release):
    x, mask = torch.randn(rows, 2, 5, 8), torch.randn(rows, 1, 5, 5)
    exported = assert_exports(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask, target="cpu")
    (attention,) = (node for node in exported.model_proto.graph.node if node.op_type == "MultiHeadAttention")
    assert len(attention.input) == inputs
    assert release_of(exported) == release


@pytest.mark.parametrize(
    ("function", "release"), [(torch.cos, (1, 29)), (lambda x: x.mT @ x, (1, 26)), (torch.exp, None)]
)
def test_float64_kernels_that_came_late(function, release):
    assert release_of(assert_exports(function, torch.randn(2, 3, 3, dtype=torch.float64))) == release


def test_quantizing_counts_too():
    table = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64)).eval()
    exported = exporter.export(table, (torch.arange(5),), target="cpu", quantize="int4", verify=False)
    assert release_of(exported) == (1, 23)
