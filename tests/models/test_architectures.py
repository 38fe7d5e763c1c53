import pytest

from exporter.hub.graphs.transformers_graphs import parts_of
from models import architectures, sweep

ALWAYS = {"mixtral", "whisper", "timm/test_convnext"}


@pytest.mark.parametrize(
    "name", [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.sweep) for name in architectures.NAMES]
)
def test_exports_with_dynamic_shapes(name):
    model = architectures.build(name)
    assert sweep.verdict_on(parts_of(model)) == ("ok", "with a cache" if model.can_generate() else "")
