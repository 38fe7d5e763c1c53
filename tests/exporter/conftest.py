import shutil
import sys

import pytest

from scripts import cuda_stand_ins, cuda_survey


@pytest.fixture
def real_placements():
    has_provider = sys.platform == "linux" and cuda_stand_ins.provider_libraries()[0].exists()
    if not has_provider or not all(map(shutil.which, ["cc", "nm", "objdump"])):
        pytest.skip("the stand-ins for CUDA need Linux, onnxruntime-gpu, a C compiler and binutils")
    return cuda_survey.real_placements
