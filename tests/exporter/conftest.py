import pytest

from scripts import cuda_stand_ins, cuda_survey
from scripts.dry_run import dry_runs


def _need_stand_ins():
    if not cuda_stand_ins.is_available():
        pytest.skip("needs Linux, onnxruntime-gpu, a C compiler and binutils")


@pytest.fixture
def real_placements():
    _need_stand_ins()
    return cuda_survey.real_placements


@pytest.fixture(scope="session")
def dry_run():
    _need_stand_ins()
    with dry_runs() as run:
        yield run
