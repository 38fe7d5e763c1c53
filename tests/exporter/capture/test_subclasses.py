import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.support import assert_exports, ramp

aten = torch.ops.aten
NARROW = {torch.int8: ir.DataType.INT8, torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN}


class Scaled(torch.Tensor):
    """Narrow codes and a scale. Views and copies stay narrow; other ops get the real numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        layout = {"strides": codes.stride(), "storage_offset": codes.storage_offset(), "dtype": scale.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, **layout)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not func.is_view and func.overloadpacket not in (aten.clone, aten.new_zeros):
            return func(*pytree.tree_map_only(cls, lambda one: one.codes.float() * one.scale, args), **kwargs)
        pieces = pytree.tree_map(lambda codes: cls(codes, args[0].scale), func(args[0].codes, *args[1:], **kwargs))
        return return_and_correct_aliasing(func, args, kwargs, pieces)


def use(x, w):
    pieces = [*w.chunk(2), *w.split(4), w.clone().view(6, 4), w.chunk(2)[1].as_strided((2, 4), (4, 1))]
    return [x @ piece.t() for piece in pieces], x + w.new_zeros((3, 1, 4)), nn.functional.linear(x, w)


def stored_dtypes(exported, least_size):
    return {v.dtype for v in exported.model.graph.initializers.values() if v.const_value.size >= least_size}


@pytest.mark.parametrize("dtype", NARROW)
def test_a_wrapped_weight_stays_narrow_and_stays_the_users(dtype):
    model = nn.Module()
    model.weight = weight = nn.Parameter(Scaled(ramp(6, 4).to(dtype), torch.tensor(0.5)), requires_grad=False)
    exported = assert_exports(lambda x: use(x, model.weight), ramp(2, 4), verify=True)
    assert stored_dtypes(exported, 12) == {NARROW[dtype]}
    assert list(model.parameters()) == [weight]
    assert not list(model.buffers())


@pytest.mark.parametrize("dtype", NARROW)
def test_a_wrapper_made_inside_the_model(dtype):
    def program(x, w):
        scale = w.abs().amax() / 96
        return use(x, Scaled((w / scale).round().to(dtype), scale))

    assert_exports(program, ramp(2, 4), ramp(6, 4), dynamic=[[0], None], more=[(ramp(3, 4), -ramp(6, 4))])


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ("Int8WeightOnlyConfig", torch.int8),
        ("Float8WeightOnlyConfig", torch.float8_e4m3fn),
        ("Int8DynamicActivationInt8WeightConfig", torch.int8),
    ],
)
def test_a_torchao_model(config, dtype):
    from torchao import quantization

    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).eval()
    quantization.quantize_(model, getattr(quantization, config)())
    exported = assert_exports(model, torch.randn(3, 32), dynamic=[[0]], more=[(torch.randn(5, 32),)], verify=True)
    assert stored_dtypes(exported, 1024) == {NARROW[dtype]}
