"""The sizes of the commonest ops' results. Their dtypes and layouts come from running the op on tiny tensors."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from exporter.capture.shape_rules.tiny import run_tiny
from exporter.capture.shape_rules.views import axis_of, expect_equal, may_stretch
from exporter.capture.symbolic import expect
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.statements import variables_in
from exporter.program.symbols import is_outermost, maximum, minimum, same, sample, simplified
from exporter.program.tensors import Variable
from exporter.torch_internals import UPSAMPLERS
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten
Shape = Sequence[Size]
Named = dict[str, Any]
Rule = Callable[[Named], Shape | None]  # it may put arguments that suit tiny tensors in place of the given ones


def results_of(target: OpOverload, named: Named) -> Variable | tuple[Variable, ...]:
    rule = _rule_for(target)
    shape = rule(named := dict(named)) if rule else None
    return NotImplemented if shape is None else run_tiny(target, named, shape)


@functools.cache
def _rule_for(target: OpOverload) -> Rule | None:
    is_pointwise = torch.Tag.pointwise in target.tags and torch.Tag.nondeterministic_seeded not in target.tags
    is_pointwise &= target.namespace == "aten" and torch.Tag.data_dependent_output not in target.tags
    return _RULES.get(target) or _RULES.get(target.overloadpacket) or (_pointwise if is_pointwise else None)


def broadcast_shapes(shapes: Iterable[Shape]) -> list[Size]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [functools.reduce(_broadcast, map(simplified, column)) for column in columns][::-1]


def _broadcast(first: Size, second: Size) -> Size:
    if first == 1 or second == 1 or same(first, second):
        return second if first == 1 or (second != 1 and isinstance(second, int)) else first
    message = f"the sizes {sample(first)} and {sample(second)} cannot be broadcast together"
    # An input's axis that meets a fixed size of its own is no more dynamic than that size. The export then says so,
    # or makes the axis static. It can do neither for one side of a branch.
    for axis, fixed in ((first, second), (second, first)):
        if isinstance(axis, Expr) and axis.table.example_axes.get(axis) == fixed and is_outermost(axis):
            expect(ex.equal(axis, fixed), message)
    stretches = may_stretch(first, second), may_stretch(second, first)
    if not any(stretches):
        return _agreed((first, second), message)
    return ex.broadcast(first, second) if all(stretches) else second if stretches[0] else first


def _agreed(sizes: Iterable[Size], message: str) -> Size:
    """The simplest of sizes that have to be equal."""
    first, *others = sizes
    for other in others:
        expect_equal(first, other, message)
    return min(map(simplified, (first, *others)), key=lambda size: getattr(size, "serial", -1))


def _pointwise(named: Named) -> Shape:
    return broadcast_shapes(variable.shape for variable in variables_in(named))


def _like_first(named: Named) -> Shape:
    return _first(named).shape


def _reduction(named: Named) -> Shape | None:
    self, dims = _first(named), named.get("dim")
    if any(isinstance(leaf, Variable) for leaf in list(named.values())[1:]):
        return None
    axes = _reduced_axes(self, dims)
    return [1 if axis in axes else n for axis, n in enumerate(self.shape) if named.get("keepdim") or axis not in axes]


def _extreme(named: Named) -> Shape | None:
    if (shape := _reduction(named)) is not None:
        self = _first(named)
        for axis in sorted(_reduced_axes(self, named.get("dim"))) if self.rank else ():
            expect(self.shape[axis] >= 1, "an axis of length 0 has no largest or smallest element")
    return shape


def _reduced_axes(self: Variable, dims: int | Sequence[int] | None) -> set[int]:
    return {axis_of(dim, self.rank) for dim in ([dims] if isinstance(dims, int) else dims or range(self.rank))}


def _first(named: Named) -> Variable:
    return next(iter(named.values()))


def _product(left: Shape, right: Shape) -> Shape:
    expect(len(left) > 0 < len(right), "both operands of a matrix product need at least one axis")
    inner = left[-1], right[-2 if len(right) > 1 else 0]
    _agreed(inner, f"matrices with the inner sizes {sample(inner[0])} and {sample(inner[1])} cannot be multiplied")
    return [*broadcast_shapes([left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _matmul(named: Named) -> Shape:
    left, right = variables_in(named)[-2:]
    return _product(left.shape, right.shape)


def _einsum(named: Named) -> Shape | None:
    operands, arrow, result = named["equation"].replace(" ", "").replace("...", ".").partition("->")
    terms = operands.split(",")
    if len(terms) != len(named["tensors"]):
        return None
    axes: dict[str, list[Shape]] = collections.defaultdict(list)  # an ellipsis stands for several
    for term, tensor in zip(terms, named["tensors"], strict=True):
        start = 0
        for label in term:
            stop = start + (tensor.rank - len(term) + 1 if label == "." else 1)
            axes[label].append(tensor.shape[start:stop])
            start = stop
    shapes = {label: broadcast_shapes(found) for label, found in axes.items()}
    labels = result if arrow else sorted(label for label in axes if label == "." or operands.count(label) == 1)
    return [size for label in labels for size in shapes.get(label, ())]


def _linear(named: Named) -> Shape:
    return _product(named["input"].shape, named["weight"].shape[::-1])


def _attention(named: Named) -> Shape | None:
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    if named["dropout_p"] != 0 or not len(query) == len(key) == len(value) > 2 or not same(query[-1], value[-1]):
        return None
    _agreed((query[-1], key[-1]), "queries and keys must have the same width")
    _agreed((key[-2], value[-2]), "there must be as many keys as values")
    others = ((*shape[:-3], 1) if named["enable_gqa"] else shape[:-2] for shape in (key, value))
    return *broadcast_shapes([query[:-2], *others]), query[-2], value[-1]


def _norm(named: Named) -> Shape:
    shape, normalized = named["input"].shape, named["normalized_shape"]
    for pair in zip(reversed(shape), reversed(normalized), strict=False):
        _agreed(pair, f"the input does not end in the normalized shape {list(map(sample, normalized))}")
    named["normalized_shape"] = [1 if size == 1 else 2 for size in shape[-len(normalized) :]]
    return shape


def _batch_norm(named: Named) -> Shape | None:
    input, *others = variables_in(named)
    if input.rank < 2:
        return None
    _agreed([input.shape[1], *(other.type.numel for other in others)], "a batch norm got another number of channels")
    return input.shape


def _group_norm(named: Named) -> Shape | None:
    shape = _batch_norm(named)
    if shape is None or not isinstance(shape[1], int) or named["num_groups"] < 1 or shape[1] % named["num_groups"]:
        return None
    named["num_groups"] = 1
    return shape


def _each(sizes: Sequence[Size], count: int) -> Sequence[Size]:
    return list(sizes) * count if len(sizes) == 1 else sizes


def _windows(sizes: Shape, kernel: Shape, named: Named) -> list[Size]:
    options = (named.get("stride") or kernel, named["padding"], named.get("dilation", [1]))
    counts = []
    for size, width, stride, padding, dilation in zip(
        sizes, *(_each(o, len(sizes)) for o in (kernel, *options)), strict=True
    ):
        room = size + 2 * padding - dilation * (width - 1) - 1
        expect(room + (stride - 1 if named.get("ceil_mode") else 0) >= 0, "the kernel is larger than the padded input")
        count = (room + stride - 1 if named.get("ceil_mode") else room) // stride + 1
        counts.append(minimum(count, (size + padding + stride - 1) // stride) if named.get("ceil_mode") else count)
    return counts


def _convolution(named: Named) -> Shape | None:
    input, weight, groups = named["input"], named["weight"], named["groups"]
    is_plain = weight.rank == 4 or (input.type.is_contiguous() and weight.type.is_contiguous())
    if input.rank != weight.rank or named.get("transposed") or not is_plain:
        return None
    _agreed((input.shape[1], weight.shape[1] * groups), "a convolution got another number of channels")
    shape = [input.shape[0], weight.shape[0], *_windows(input.shape[2:], weight.shape[2:], named)]
    named |= {"stride": [1], "padding": [1], "dilation": [1], "groups": 2 if groups != 1 == weight.shape[1] else 1}
    return shape


def _pool(rank: int, named: Named) -> Shape | None:
    self = named["self"]
    if self.rank not in (rank + 1, rank + 2) or any(
        len(named[name]) not in (1, rank) for name in ("kernel_size", "padding")
    ):
        return None
    shape = [*self.shape[:-rank], *_windows(self.shape[-rank:], named["kernel_size"], named)]
    named |= {"kernel_size": [1], "stride": [1], "padding": [0]}
    return shape


def _adaptive_pool(named: Named) -> Shape:
    sizes = named["output_size"]
    named["output_size"] = [1 if size == 1 else 2 for size in sizes]
    return [*named["self"].shape[: -len(sizes)], *sizes]


def _upsample(named: Named) -> Shape | None:
    shape, sizes, factors = named["input"].shape, named["output_size"], named["scale_factors"]
    if (sizes is None) == (factors is None):
        return None
    sizes = sizes or [ex.rounded("trunc", ex.multiply(*pair)) for pair in zip(shape[2:], factors, strict=False)]
    if 0 in sizes:
        return None
    for size in sizes:
        expect(size >= 1, "the sizes of an interpolation must be positive")
    named["output_size"], named["scale_factors"] = [1 if size == 1 else 2 for size in sizes], None
    return [*shape[:2], *sizes]


def _grid_sample(named: Named) -> Shape | None:
    image, grid = named["input"].shape, named["grid"].shape
    if len(image) != len(grid) or len(grid) != 4 or grid[-1] != 2:
        return None
    return [_agreed((image[0], grid[0]), "there must be a grid for each image"), image[1], *grid[1:-1]]


def _cat(named: Named) -> Shape | None:
    shapes = [tensor.shape for tensor in named["tensors"]]
    if len(set(map(len, shapes))) != 1 or not shapes[0]:
        return None
    along = axis_of(named["dim"], len(shapes[0]))
    message = "the tensors to join must have the same sizes on their other axes"
    return [
        sum(sizes) if axis == along else _agreed(sizes, message) for axis, sizes in enumerate(zip(*shapes, strict=True))
    ]


def _stack(named: Named) -> Shape | None:
    shapes = [tensor.shape for tensor in named["tensors"]]
    if len(set(map(len, shapes))) != 1:
        return None
    shape = [_agreed(sizes, "the tensors to stack must have the same sizes") for sizes in zip(*shapes, strict=True)]
    shape.insert(axis_of(named["dim"], len(shape) + 1), len(shapes))
    named["tensors"] = named["tensors"][:64]
    return shape


def _singular_values(named: Named) -> Shape | None:
    shape = named["A"].shape
    return [*shape[:-2], minimum(*shape[-2:])] if len(shape) > 1 else None


def _embedding(named: Named) -> Shape:
    return [*named["indices"].shape, *named["weight"].shape[1:]]


def _gather(named: Named) -> Shape | None:
    self, index = named["self"], named["index"]
    if self.rank != index.rank or not isinstance(named["dim"], int):
        return None
    along = axis_of(named["dim"], self.rank)
    for axis in set(range(self.rank)) - {along}:
        expect(index.shape[axis] <= self.shape[axis], "the index of gather() is larger than the tensor")
    return index.shape


def _take_along(named: Named) -> Shape | None:
    self, indices = named["self"], named["indices"]
    if named["dim"] is None or not self.rank or self.rank != indices.rank:
        return None
    along = axis_of(named["dim"], self.rank)
    return broadcast_shapes([[1 if axis == along else size for axis, size in enumerate(self.shape)], indices.shape])


def _index(named: Named) -> Shape | None:
    self, indices = named["self"], named["indices"]
    given = [axis for axis, index in enumerate(indices) if index is not None]
    if not given or len(indices) > self.rank or any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in given):
        return None
    picked = broadcast_shapes(indices[axis].shape for axis in given)
    kept = [size for axis, size in enumerate(self.shape) if axis not in given]
    place = given[0] if given[-1] - given[0] == len(given) - 1 else 0
    return [*kept[:place], *picked, *kept[place:]]


def _factory(named: Named) -> Shape | None:
    shape = named["size"]
    if 0 in shape:
        return None
    for size in shape:
        expect(size >= 0, "a tensor cannot have a negative size")
    named["size"] = [1 if size == 1 else 2 for size in shape]
    return shape


def _arange(named: Named) -> Shape | None:
    start, end, step = named.get("start", 0), named["end"], named.get("step", 1)
    if type(step) is not int or step == 0 or any(ex.kind_of(number) is not int for number in (start, end)):
        return None
    distance = (end - start) * int(math.copysign(1, step))
    expect(distance >= 0, "the bounds of arange() disagree with the sign of its step")
    named |= {"start": 0, "end": 2, "step": 1}
    return [(distance + abs(step) - 1) // abs(step)]


def _pad(named: Named) -> Shape | None:
    shape, pad = list(named["self"].shape), named["pad"]
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        return None
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        if (mode := named.get("mode")) in ("reflect", "circular"):
            for amount in (before, after):
                expect(amount + (mode == "reflect") <= shape[-axis], "the padding is longer than the axis")
        shape[-axis] += before + after
        expect(shape[-axis] >= 0, "the padding takes away more than there is")
    named["pad"] = [int(isinstance(amount, Expr) or amount > 0) for amount in pad]
    return shape


def _diff(named: Named) -> Shape | None:
    shape = list(named["self"].shape)
    if not shape or named["n"] < 1 or named["prepend"] is not None or named["append"] is not None:
        return None
    axis = axis_of(named["dim"], len(shape))
    shape[axis], named["n"] = maximum(shape[axis] - named["n"], 0), 1
    return shape


def _repeat(named: Named) -> Shape | None:
    self, repeats = named["self"], named["repeats"]
    if len(repeats) < self.rank or 0 in repeats:
        return None
    for count in repeats:
        expect(count >= 0, "repeat() got a negative count")
    named["repeats"] = [1] * len(repeats)
    return [size * count for size, count in zip((1,) * (len(repeats) - self.rank) + self.shape, repeats, strict=True)]


def _for(rule: Rule, *targets: Hashable) -> dict[Hashable, Rule]:
    return dict.fromkeys(targets, rule)


_RULES: dict[Hashable, Rule] = {
    **_for(_pointwise, aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar, aten.isclose),
    **_for(_pointwise, aten.masked_fill, aten.__and__, aten.__or__, aten.__xor__, aten.rsub, aten.floor_divide),
    **_for(_pointwise, aten.max.other, aten.min.other, aten.gelu, aten.hardswish, aten.leaky_relu, aten.hardtanh),
    **_for(_like_first, aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.tril, aten.triu),
    **_for(_like_first, aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.cumsum, aten.flip),
    **_for(_like_first, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.relu6),
    **_for(_extreme, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max, aten.min),
    **_for(_reduction, aten.sum, aten.mean),
    **_for(_reduction, aten.any.default, aten.any.dim, aten.all.default, aten.all.dim, aten.logsumexp),
    **_for(_matmul, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm),
    **_for(_factory, aten.zeros, aten.ones, aten.full, aten.empty, aten.new_zeros, aten.new_ones, aten.new_full),
    **_for(_convolution, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    **{
        getattr(aten, name.format(rank)): functools.partial(_pool, rank)
        for name in ("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices")
        for rank in (1, 2, 3)
    },
    **_for(_upsample, *(getattr(aten, name).vec for name in UPSAMPLERS)),
    **_for(_norm, aten.layer_norm, aten.rms_norm),
    **_for(_cat, aten.cat, aten.concat, aten.concatenate),
    **_for(_pad, aten.pad, aten.constant_pad_nd),
    aten.adaptive_avg_pool2d: _adaptive_pool,
    aten.arange: _arange,
    aten.batch_norm: _batch_norm,
    aten.diff: _diff,
    aten.einsum: _einsum,
    aten.embedding: _embedding,
    aten.gather: _gather,
    aten.grid_sampler: _grid_sample,
    aten.group_norm: _group_norm,
    aten.index.Tensor: _index,
    aten.linalg_svdvals: _singular_values,
    aten.linear: _linear,
    aten.repeat: _repeat,
    aten.scaled_dot_product_attention: _attention,
    aten.take_along_dim: _take_along,
    aten.stack: _stack,
}
