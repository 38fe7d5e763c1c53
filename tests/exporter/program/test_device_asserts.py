import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.program.device_asserts import InvalidOperand, check_operands
from exporter.torch_internals import TorchDispatchMode

TABLE = torch.arange(12.0).view(3, 4)
# Each takes the indices 0 to 2.
INDEXING = {
    "embedding": lambda ids: F.embedding(ids, TABLE),
    "embedding_bag": lambda ids: F.embedding_bag(ids[None], TABLE),
    "index": lambda ids: TABLE.T[:, ids],
    "index_put": lambda ids: TABLE.index_put((ids,), TABLE[0], accumulate=True),
    "index_select": lambda ids: TABLE.index_select(0, ids),
    "index_add": lambda ids: TABLE.index_add(0, ids, TABLE.new_ones(len(ids), 4)),
    "index_fill": lambda ids: TABLE.index_fill(0, ids, 1),
    "gather": lambda ids: TABLE.gather(0, ids[:, None]),
    "scatter_add": lambda ids: TABLE[:, 0].scatter_add(0, ids, ids.float()),
    "take": lambda ids: TABLE[:, 0].take(ids),
    "cross_entropy": lambda ids: F.cross_entropy(TABLE.T, ids),
    "multi_margin_loss": lambda ids: F.multi_margin_loss(TABLE.T, ids),
    "binary_cross_entropy": lambda ids: F.binary_cross_entropy(ids / 2, TABLE[0] / 3),
    "bernoulli": lambda ids: torch.bernoulli(ids / 2) * 0,
    "repeat_interleave": lambda ids: TABLE[0].repeat_interleave(2 - ids),
}


class Checked(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        check_operands(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


class Watching(TorchDispatchMode):
    """Beneath validation's own mode, it sees what reaches the kernels."""

    def __init__(self):
        super().__init__()
        self.raised = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            return op(*args, **(kwargs or {}))
        except Exception as error:
            self.raised.append(error)
            raise


@pytest.mark.parametrize("name", INDEXING)
def test_the_check_agrees_with_the_kernel(name):
    valid, invalid = torch.tensor([0, 2, 1, 2]), torch.tensor([0, 3, 1, 2])
    with pytest.raises((RuntimeError, IndexError)):
        INDEXING[name](invalid)
    with Checked():
        INDEXING[name](valid)
        with pytest.raises(InvalidOperand):
            INDEXING[name](invalid)


@pytest.mark.parametrize("name", ["embedding", "index", "gather", "cross_entropy"])
@pytest.mark.parametrize("index", [lambda ids: ids, lambda ids: 2 * ids], ids=["direct", "computed"])
def test_no_invented_index_reaches_a_kernel_out_of_range(name, index):
    def model(ids):
        return INDEXING[name](index(ids))

    zeros = torch.zeros(4, dtype=torch.long)
    exported = exporter.export(model, (zeros,), verify=False)
    with Watching() as kernels:
        report = exporter.validate(model, exported.model, (zeros,))
    assert kernels.raised == []
    assert len(report.trials) == 2


def test_invented_indices_go_up_to_the_end_of_the_table():
    zeros, wrong = torch.zeros(4, dtype=torch.long), TABLE.index_fill(0, torch.tensor(2), 0)
    exported = exporter.export(lambda ids: F.embedding(ids, wrong), (zeros,), verify=False)
    with pytest.raises(exporter.ValidationError):
        exporter.validate(INDEXING["embedding"], exported.model, (zeros,))
