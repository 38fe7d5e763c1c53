"""Average pools."""

from collections.abc import Sequence
from typing import Any

from onnx_ops.core import DOUBLE, Value, constant, lowers, op
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.nn.padding import pad_last
from onnx_ops.ops.nn.spans import Spans, areas, span_sums, spread_over_spans
from onnx_ops.ops.nn.windows import (
    Sizes,
    Window,
    are_static,
    attributes_of,
    batched,
    even_windows,
    per_axis,
    pool_windows,
)


def _has_kernel(value: Value) -> bool:
    return value.dtype.is_floating_point() and value.dtype != DOUBLE and 0 not in value.dims[1:]


def _average(value: Value, windows: Sequence[Window], count_padding: bool, divisor: int | None = None) -> Value:
    # ONNX Runtime 1.21 to 1.24 count one axis's padding for another's.
    has_kernel = (
        _has_kernel(value) and are_static(*windows) and not (count_padding and len({w.before for w in windows}) > 1)
    )
    if divisor is not None or not has_kernel:
        return _mean_of_spans(value, *_sliding(value, windows, count_padding, divisor))
    if count_padding and any(window.after != window.before for window in windows):
        # The padding that was asked for counts, and that which ceil mode adds does not.
        padding = [window.before for window in windows]
        beyond = [window._replace(before=0, after=window.after - window.before) for window in windows]
        return _average(pad_last(value, padding, padding), beyond, count_padding=False)
    attributes = attributes_of(windows) | {"dilations": None, "count_include_pad": int(count_padding)}
    return batched(lambda batch: op.AveragePool(batch, **attributes), value, len(windows))


def _sliding(
    value: Value, windows: Sequence[Window], count_padding: bool, divisor: int | None
) -> tuple[list[Spans], Value]:
    """The spans of a sliding window, and what their sums are divided by."""
    axes = list(zip(windows, value.sizes()[-len(windows) :], strict=True))
    spans = [Spans.sliding(window, length) for window, length in axes]
    if divisor is not None:
        return spans, constant(divisor, value.dtype)
    if count_padding:
        return spans, areas([op.Min(n + 2 * w.before - w.starts(w.steps(n)), w.size) for w, n in axes])
    return spans, areas([span.stops - span.firsts for span in spans])


def _adaptive(value: Value, counts: Sizes) -> tuple[list[Spans], Value]:
    spans = [Spans.adaptive(count, value.size(axis)) for axis, count in enumerate(counts, start=-len(counts))]
    return spans, areas([span.stops - span.firsts for span in spans])


def _mean_of_spans(value: Value, spans: Sequence[Spans], divisors: Value) -> Value:
    wide = widened(value.dtype)
    return (span_sums(value.to(wide), spans) / divisors.to(wide)).to(value.dtype)


def _register(rank: int) -> None:
    @lowers(f"aten.avg_pool{rank}d")
    def avg_pool(
        self: Value, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, *divisor_rule: Any
    ) -> Value:
        windows = pool_windows(self, per_axis(kernel_size, rank), stride, padding, [1], ceil_mode)
        return _average(self, windows, *divisor_rule)

    @lowers(f"aten.avg_pool{rank}d_backward", widen=True)
    def avg_pool_backward(
        grad_output: Value, self: Value, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, *rule: Any
    ) -> Value:
        windows = pool_windows(self, per_axis(kernel_size, rank), stride, padding, [1], ceil_mode)
        spans, divisors = _sliding(self, windows, *rule)
        return spread_over_spans(grad_output / divisors.to(self.dtype), spans, self.sizes()[-rank:])

    @lowers(f"aten.adaptive_avg_pool{rank}d", f"aten._adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(self: Value, output_size: Sizes) -> Value:
        counts = per_axis(output_size, rank)
        if all(count == 1 for count in counts):
            if _has_kernel(self) and self.rank == rank + 2:
                return op.GlobalAveragePool(self)
            return op.ReduceMean(self, list(range(self.rank - rank, self.rank)))
        if windows := even_windows(self, counts):
            return self if all(window.size == 1 for window in windows) else _average(self, windows, False)
        return _mean_of_spans(self, *_adaptive(self, counts))

    @lowers(f"aten._adaptive_avg_pool{rank}d_backward", widen=True)
    def adaptive_avg_pool_backward(grad_output: Value, self: Value) -> Value:
        spans, divisors = _adaptive(self, grad_output.sizes()[-rank:])
        return spread_over_spans(grad_output / divisors.to(self.dtype), spans, self.sizes()[-rank:])


for _rank in (1, 2, 3):
    _register(_rank)
