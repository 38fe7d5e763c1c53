"""The gradients of ops that read each result from a few pixels: resizing, padding and max pools."""

from onnx_ops.core import FLOAT, INT64, Size, Value, arange, flatten, full, lowers, op, reshape, unsqueeze
from onnx_ops.ops.indexing.scattering import scatter_slices
from onnx_ops.ops.nn.filters import CUBIC, Filter
from onnx_ops.ops.nn.resizing import FILTERS, ResizedAxis, smoothing_taps, taps
from onnx_ops.ops.nn.windows import Sizes, along


def _added_at(grad: Value, axis: int, places: Value, length: Size) -> Value:
    sizes = grad.sizes()
    return scatter_slices(full([*sizes[:axis], length, *sizes[axis + 1 :]], 0, grad.dtype), axis, places, grad, "add")


def _register_nearest(name: str, exact: bool) -> None:
    @lowers(f"aten.{name}_backward", widen=True)
    def nearest_backward(grad_output: Value, output_size: Sizes, input_size: Sizes, *scales: float | None) -> Value:
        for index, axis in enumerate(map(ResizedAxis, input_size[2:], output_size, scales), start=2):
            counting = arange(axis.size).to(FLOAT)
            step = axis.step(FLOAT) if exact else axis.step_or_ratio(FLOAT, False, [1, 2])
            places = op.Min(((counting + 0.5 if exact else counting) * step).to(INT64), axis.length - 1)
            grad_output = _added_at(grad_output, index, places.shaped([axis.size]), axis.length)
        return grad_output


def _register_filtered(name: str, filter: Filter) -> None:
    @lowers(f"aten.{name}_backward", widen=True)
    def filtered_backward(
        grad_output: Value, output_size: Sizes, input_size: Sizes, align_corners: bool, *scales: float | None
    ) -> Value:
        grad = grad_output
        for index, axis in enumerate(map(ResizedAxis, input_size[2:], output_size, scales), start=2):
            step = axis.step_or_ratio(grad.dtype, align_corners, [] if filter is CUBIC else [1])
            smooths = name.endswith("_aa")
            places, weights = smoothing_taps(axis, step, filter) if smooths else taps(axis, step, filter, align_corners)
            sizes, spread = grad.sizes(), unsqueeze(grad, [index + 1])
            count = axis.size * weights.size(1)
            shares = reshape(spread * along(weights, index, spread), [*sizes[:index], count, *sizes[index + 1 :]])
            grad = _added_at(shares, index, flatten(places.to(INT64)).shaped([count]), axis.length)
        return grad


def _register_padding(rank: int, mode: str) -> None:
    @lowers(f"aten.{mode}_pad{rank}d_backward", widen=True)
    def pad_backward(grad_output: Value, self: Value, padding: Sizes) -> Value:
        for axis, before in zip(reversed(range(self.rank)), padding[::2], strict=False):
            last, places = self.size(axis) - 1, arange(grad_output.size(axis)) - before
            places = last - abs(last - abs(places)) if mode == "reflection" else op.Min(op.Max(places, 0), last)
            grad_output = _added_at(grad_output, axis, places.shaped([grad_output.size(axis)]), self.size(axis))
        return grad_output


for _rank in (1, 2, 3):
    _register_nearest(f"upsample_nearest{_rank}d", exact=False)
    _register_nearest(f"_upsample_nearest_exact{_rank}d", exact=True)
    _register_padding(_rank, "reflection")
    _register_padding(_rank, "replication")
for _name, _filter in FILTERS.items():
    _register_filtered(_name, _filter)
