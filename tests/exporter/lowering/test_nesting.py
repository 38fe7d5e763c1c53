import pytest
import torch

from tests.support import assert_exports, ramp

CHAINS = {
    "elif": "    s = x.sum()\n    if s < -9:\n        x = x[:1]\n" + "    elif s < {0}:\n        x = x + {0}\n" * 40,
    "returns": "    if x.sum() < {0}:\n        return x[:2] * {0}\n    x = x.flip(0) - 0.25\n" * 40,
}


@pytest.mark.parametrize("kind", CHAINS)
def test_a_long_chain_of_branches_gives_a_file_that_loads(kind, tmp_path):
    pieces = CHAINS[kind].split("{0}")
    body = "".join(piece + str(place // 2) for place, piece in enumerate(pieces[:-1])) + pieces[-1]
    (path := tmp_path / "chain.py").write_text(source := f"def f(x):\n{body}    return x\n")
    exec(compile(source, path, "exec"), namespace := {})
    more = [(torch.full((2,), total / 2),) for total in range(-10, 70, 3)]
    assert_exports(namespace["f"], ramp(3), dynamic=[[0]], more=more)
