"""The gradients of activations, of masked writes and of weight norm."""

from collections.abc import Sequence

from onnx_ops.core import INT64, Scalar, Size, Value, aten, expand, flatten, full, lowers, narrow, op, reshape, volume
from onnx_ops.ops.indexing.scattering import scatter_slices
from onnx_ops.ops.reductions.sums import sum_


@lowers(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad_output: Value, self: Value, lambd: Scalar) -> Value:
    return op.Where(abs(self) <= lambd, 0, grad_output)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(grad_output: Value, mask: Value, sizes: Sequence[Size]) -> Value:
    chosen, count = flatten(expand(mask, grad_output.sizes())), volume(sizes)
    places = op.Where(chosen, op.CumSum(chosen.to(INT64), 0, exclusive=1), count).shaped_like(chosen)
    with_spare = scatter_slices(full([count + 1], 0, grad_output.dtype), 0, places, flatten(grad_output), "add")
    return reshape(narrow(with_spare, 0, 0, count), sizes)


@lowers(aten._weight_norm_interface_backward, widen=True)
def weight_norm_backward(grad_w: Value, v: Value, g: Value, norms: Value, dim: int) -> tuple[Value, Value]:
    others = [axis for axis in range(v.rank) if axis != dim]
    along_v = sum_(grad_w * v, others, keepdim=True) if others else grad_w * v
    gain, norms = reshape(g, along_v.sizes()), reshape(norms, along_v.sizes())
    return gain / norms * (grad_w - v * (along_v / (norms * norms))), reshape(along_v / norms, g.sizes())
