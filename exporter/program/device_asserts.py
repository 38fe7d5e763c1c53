"""The operands on which CUDA's kernels assert.

On the CPU such a call raises. On a GPU it ends the CUDA context, and the process cannot use the GPU again. So a call
on values that we made up is checked here first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from onnx_ops.core.arguments import Named, bind, leaves
from onnx_ops.torch_internals import OpOverload

Range = tuple[torch.Tensor, float, float]  # the elements of a tensor, with the least and the greatest valid value


class InvalidOperand(RuntimeError):
    """The call was not made."""


def check_operands(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    name = target.overloadpacket.__name__.strip("_").removeprefix("unsafe_")
    if target.namespace != "aten" or name not in RANGES:
        return
    for values, low, high in RANGES[name](bind(target, args, kwargs)):
        if values.numel() and not values.is_meta:
            least, greatest = (bound.item() for bound in values.aminmax())
            if not low <= least <= greatest <= high:
                found = greatest if low <= least else least
                raise InvalidOperand(f"{name} takes values from {low} to {high}, and got {found}")


def check_operands_on_gpu(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves([args, kwargs])):
        check_operands(target, args, kwargs)


def _size(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim else 1


def _rows(call: Named) -> Iterator[Range]:
    yield call["indices"], 0, len(call["weight"]) - 1
    if (offsets := call.get("offsets")) is not None:
        yield offsets[:1], 0, 0
        yield offsets, 0, call["indices"].numel()
        yield offsets.diff(), 0, torch.inf


def _along_axis(call: Named) -> Iterator[Range]:
    yield call["index"], 0, _size(call["self"], call["dim"]) - 1


def _from_either_end(call: Named) -> Iterator[Range]:
    size = _size(call["self"], call["dim"]) if "dim" in call else call["self"].numel()
    yield call["index"], -size, size - 1


def _advanced(call: Named) -> Iterator[Range]:
    sizes, axis = call["self"].shape, 0
    for index in call["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and axis < len(sizes):
            yield index, -sizes[axis], sizes[axis] - 1
        axis += index.ndim if is_mask else 1


def _classes(call: Named) -> Iterator[Range]:
    scores, labels = call["self"], call["target"]
    if not labels.is_floating_point():
        counted = labels[labels != call["ignore_index"]] if "ignore_index" in call else labels
        yield counted, 0, _size(scores, min(scores.ndim - 1, 1)) - 1


def _probabilities(call: Named) -> Iterator[Range]:
    yield from ((call[name], 0, 1) for name in ("self", "target"))


def _bernoulli(call: Named) -> Iterator[Range]:
    if isinstance(probability := call.get("p", call["self"]), torch.Tensor):
        yield probability, 0, 1


def _weights(call: Named) -> Iterator[Range]:
    limits = torch.finfo(call["self"].dtype)
    yield call["self"], 0, limits.max
    yield call["self"].sum(-1), limits.tiny * limits.eps, torch.inf


def _repeats(call: Named) -> Iterator[Range]:
    if isinstance(repeats := call["repeats"], torch.Tensor):
        yield repeats, 0, torch.inf
        if "self" not in call and call["output_size"] is not None:
            yield repeats.sum(), call["output_size"], call["output_size"]


def _unpooled(call: Named) -> Iterator[Range]:
    yield call["indices"], 0, torch.Size(call["output_size"]).numel() - 1


def _masked_scatter(call: Named) -> Iterator[Range]:
    yield torch.broadcast_tensors(call["mask"], call["self"])[0].sum(), 0, call["source"].numel()


def _segments(call: Named) -> Iterator[Range]:
    for name in ("lengths", "offsets"):
        if call[name] is not None:
            yield call[name], 0, call["data"].shape[call["axis"]]


RANGES: dict[str, Callable[[Named], Iterator[Range]]] = {
    name: ranges
    for names, ranges in {
        "embedding embedding_bag embedding_bag_forward_only": _rows,
        "index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce": _along_axis,
        "index_fill take put": _from_either_end,
        "index index_put index_put_impl": _advanced,
        "cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward multi_margin_loss": _classes,
        "multilabel_margin_loss_forward": lambda call: iter([(call["target"], -1, _size(call["self"], -1) - 1)]),
        "ctc_loss cudnn_ctc_loss": lambda call: iter([(call["targets"], -torch.inf, call["log_probs"].shape[-1] - 1)]),
        "binary_cross_entropy": _probabilities,
        "bernoulli": _bernoulli,
        "multinomial": _weights,
        "poisson": lambda call: iter([(call["self"], 0, torch.inf)]),
        "assert_async": lambda call: iter([(call["self"] != 0, 1, 1)]),
        "repeat_interleave": _repeats,
        "max_unpool2d max_unpool3d": _unpooled,
        "masked_scatter": _masked_scatter,
        "segment_reduce": _segments,
    }.items()
    for name in names.split()
}
