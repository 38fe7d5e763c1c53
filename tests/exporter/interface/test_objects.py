import dataclasses
import functools
import types

import pytest
import torch

import exporter
from tests.support import assert_same, ramp


class Masked:
    def __init__(self, pixels, mask, gain=2):
        self.pixels, self.mask, self.gain = pixels, mask, gain


class Slotted:
    __slots__ = ("_inner",)

    def __init__(self, inner):
        self._inner = inner


class Tagged(torch.Tensor):
    pass


def masked(image):
    return image.pixels * image.mask * image.gain


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize(
    "spec",
    [{0: "n"}, {"pixels": {0: "n"}, "mask": {0: "n"}}, [{0: "n"}, {0: "n"}], Masked({0: "n"}, {0: "n"})],
    ids=["all", "by name", "in order", "own class"],
)
def test_an_objects_tensors_are_inputs_with_dynamic_axes(spec):
    exported = exporter.export(masked, (Masked(ramp(4, 3), ramp(4, 1)),), dynamic_shapes=[spec], verify=False)
    assert names(exported.model.graph.inputs) == ["image_pixels", "image_mask"]
    other = Masked(-ramp(6, 3), ramp(6, 1))
    assert_same(exported(other), masked(other))
    with pytest.raises(exporter.InvalidInputError, match=r"'gain'.* was fixed to 2"):
        exported(Masked(ramp(4, 3), ramp(4, 1), gain=3))


def test_objects_nest_and_come_back_as_dicts(tmp_path):
    def function(box):
        return Masked(masked(box._inner), box._inner.mask > 2, "label")

    exporter.export(function, (Slotted(Masked(ramp(4, 3), ramp(4, 1))),), tmp_path / "m.onnx")
    other = Slotted(Masked(-ramp(4, 3), ramp(4, 1)))
    assert_same(exporter.load(tmp_path / "m.onnx")(other), vars(function(other)))


def test_an_attribute_beside_a_dataclasss_fields_is_an_input():
    @dataclasses.dataclass
    class Pair:
        x: torch.Tensor

        def __post_init__(self):
            self.twice = self.x * 2

    exported = exporter.export(lambda pair: pair.twice + 1, (Pair(ramp(2)),))
    assert exported(Pair(-ramp(2))).tolist() == [-1, -3]


def test_a_distribution_goes_in_and_comes_out():
    def widened(prior):
        return torch.distributions.Normal(prior.mean + torch.ones(prior.batch_shape), prior.stddev * 2)

    normal = torch.distributions.Normal
    exported = exporter.export(widened, (normal(ramp(3), ramp(3)),), dynamic_shapes=[{0: "n"}])
    assert_same(exported(normal(ramp(5), ramp(5))), {"loc": ramp(5) + 1, "scale": ramp(5) * 2})


def _closing_over(tensor):
    return lambda: tensor


def _with_way_back(tensor):
    outer = types.SimpleNamespace(x=tensor, inner=types.SimpleNamespace(y=tensor + 1))
    outer.inner.get = functools.partial(getattr, outer, "x")
    return outer


@pytest.mark.parametrize(
    ("function", "holder"),
    [(lambda x, get: x + get(), _closing_over), (lambda x, outer: x + outer.inner.get(), _with_way_back)],
)
def test_a_tensor_that_cannot_be_an_input_is_not_frozen(function, holder):
    with pytest.raises(exporter.CaptureError, match="cannot become an input"):
        exporter.export(function, (ramp(3), holder(ramp(3))), verify=False)


def test_a_subclass_keeps_its_class():
    def function(x, y):
        scale = 2 if isinstance(x + 1, Tagged) and isinstance(y.as_subclass(Tagged), Tagged) else 3
        return x.as_subclass(torch.Tensor) * scale + y

    exported = exporter.export(function, (ramp(3).as_subclass(Tagged), ramp(3)))
    assert exported(ramp(3), ramp(3)).tolist() == [3, 6, 9]


def test_a_jagged_tensor_is_refused_by_name():
    jagged = torch.nested.nested_tensor([ramp(2), ramp(3)], layout=torch.jagged)
    with pytest.raises(exporter.InvalidInputError, match=r"'x' is a nested \(jagged\) tensor"):
        exporter.export(lambda x: x * 2, (jagged,))
