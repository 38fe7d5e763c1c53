import numpy as np
import pytest
import torch

import exporter
from tests.support import assert_exports

WINDOW = np.hanning(4)


def in_place(x):
    y = x * 2
    array = y.numpy()
    array[:, 0] = 7
    array += 1
    first = array[0, 1]
    array[0, 1] = 0
    total = first
    total += array[1, 1]
    return y, torch.tensor(first), torch.tensor(total)


def folded_by_period(x):
    period = x.shape[0] // (x.sum(1).argmax(0, keepdim=True) + 1).numpy()
    padded = torch.cat([x, torch.zeros(-x.shape[0] % period[0], 4)])
    return padded.reshape((-1, period[0], 4)).cumsum(1)


CASES = {
    "made to size": lambda x: torch.tensor(
        np.triu(np.ones((len(x), 4))) + np.eye(len(x), 4) * np.linspace(0, 1, len(x))[:, None]
    ),
    "table": lambda x: x + torch.FloatTensor(np.sin(np.array([[at / 3**j for j in range(4)] for at in range(len(x))]))),
    "numbers": lambda x: (
        x[: int(np.clip(np.power(2, np.floor(np.log2(len(x)))), 1, np.min([len(x), 3])))] * np.float32(len(x))
    ),
    "scalars as sizes": folded_by_period,
    "methods of a size": lambda x: x[: 2 * np.ceil(np.log(x.shape[0])).astype("int").item() - 2],
    "reduction": lambda x: x / torch.from_numpy(np.abs(x.numpy()).max(axis=1, keepdims=True) + 1e-3),
    "constant": lambda x: torch.tensor((WINDOW * x.detach().cpu().numpy()).astype(np.float32)),
    "joined": lambda x: torch.as_tensor(np.concatenate([x.numpy().T, np.where(x.numpy() > 0, 1.0, 0.0).T], axis=1)),
    "scalar": lambda x: x * x.numpy().std() + np.mean(x.numpy()).item(),
    "float": lambda x: x * float(x.numpy().max()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x).clip(0, 1) + np.array(x.numpy())),
    "sizes": lambda x: torch.from_numpy(np.arange(x.shape[0]) * 2) + x.numpy().reshape(x.shape[0], 2, 2).shape[0],
    "branch": lambda x: x + 1 if x.numpy().sum() > 0 else x - 1,
    "linalg": lambda x: torch.from_numpy(np.linalg.norm(x.numpy(), axis=1) + np.argsort(x.numpy())[:, 0].astype("f")),
    "in place": in_place,
}


@pytest.mark.parametrize("name", CASES)
def test_numpy_is_mirrored(name):
    assert_exports(CASES[name], torch.rand(3, 4), dynamic=[[0]], more=[(torch.randn(5, 4) * 3 - 2,)])


@pytest.mark.parametrize("function", [np.unwrap, lambda array: np.frombuffer(np.asarray(array).tobytes(), np.float32)])
def test_what_has_no_mirror_is_never_frozen(function):
    with pytest.raises(exporter.CaptureError, match=r"test_numpy\.py"):
        exporter.export(lambda x: torch.from_numpy(function(x.numpy())), torch.rand(4), verify=False)
