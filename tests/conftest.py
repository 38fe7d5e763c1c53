import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from exporter.runtime.providers import cuda_obstacle

        if obstacle := cuda_obstacle():
            pytest.skip(f"the CUDA provider does not work here: {obstacle}")
