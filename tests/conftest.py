import os
import traceback

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_the_threads_of_xdist(monkeypatch):
    """They draw no random numbers, but any thread that runs keeps an export from rewinding the generators."""
    from exporter.isolation import randomness

    def is_of_xdist(frame):
        return any("execnet" in outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame))

    every = randomness.other_threads
    monkeypatch.setattr(randomness, "other_threads", lambda: {k: f for k, f in every().items() if not is_of_xdist(f)})


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from exporter.runtime.providers import cuda_obstacle

        if obstacle := cuda_obstacle():
            pytest.skip(f"the CUDA provider does not work here: {obstacle}")
