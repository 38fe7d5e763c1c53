import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports

REDUCTIONS = ["none", "mean", "sum"]


def test_classification_with_weights_smoothing_and_ignored_targets():
    def losses(logits, target, weight):
        return [
            (
                F.cross_entropy(logits, target, weight, ignore_index=1, reduction=reduction, label_smoothing=0.2),
                F.cross_entropy(logits, logits.softmax(1).flip(1), weight, reduction=reduction, label_smoothing=0.1),
                F.nll_loss(logits, target, ignore_index=1, reduction=reduction),
            )
            for reduction in REDUCTIONS
        ]

    weight = torch.rand(4)
    more = [(torch.randn(5, 4, 2), target, weight) for target in (torch.randint(4, (5, 2)), torch.ones(5, 2).long())]
    args = torch.randn(2, 4, 3), torch.randint(4, (2, 3)), weight
    assert_exports(losses, *args, dynamic=[[0, 2], [0, 1], None], more=more)


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_with_repeated_empty_and_impossible_targets(concatenated):
    def losses(logits, *given):
        return [F.ctc_loss(logits.log_softmax(2), *given, reduction=r, zero_infinity=r != "none") for r in REDUCTIONS]

    def inputs(time, targets, durations):
        rows = [torch.tensor(row, dtype=torch.int64) for row in targets]
        labels = torch.cat(rows) if concatenated else torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return torch.randn(time, len(rows), 4), labels, torch.tensor(durations), torch.tensor(list(map(len, rows)))

    dynamic = [[0, 1], [0] if concatenated else [0, 1], [0], [0]]
    more = [inputs(9, [[1, 1, 2, 3], [], [2, 2]], [8, 4, 2])]
    assert_exports(losses, *inputs(6, [[1, 2, 2], [3]], [6, 4]), dynamic=dynamic, more=more)
