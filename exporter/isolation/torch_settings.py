"""The settings of PyTorch under which eager is the reference."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from exporter.isolation.running_code import may_call_back, unwatched


class AttentionAsWritten(torch.overrides.TorchFunctionMode):
    """Under any function mode, `nn.MultiheadAttention` and the layers around it leave their fast path.

    That path zeroes padded positions, which the layers as written do not. PyTorch's own switch is for all threads.
    """

    was_called = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.was_called |= func is torch.nn.functional.multi_head_attention_forward
        call = functools.partial(func, *args, **(kwargs or {}))
        return call() if may_call_back(func) else unwatched(call)


@contextlib.contextmanager
def plain_eager(differentiates: bool = False) -> Iterator[None]:
    """Eager PyTorch without compilation or TF32, and with gradients only for a model that needs them."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiates),
        torch.compiler.set_stance("force_eager"),
        full_float32(),
    ):
        yield


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32, and the bfloat16 shortcut of the CPU, for the length of the block."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    backends = [torch.backends.cuda.matmul, *operator.attrgetter("conv", "rnn")(cudnn)]
    backends += operator.attrgetter("matmul", "conv", "rnn")(mkldnn)
    precisions = [(backend, backend.fp32_precision) for backend in backends]
    with contextlib.ExitStack() as undo:
        undo.callback(_set_precisions, precisions)
        # PyTorch has an older set of switches, and refuses to read them once they disagree with the newer.
        with contextlib.suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            if torch.cuda.is_initialized() and cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for backend in backends:
            if backend.fp32_precision not in ("ieee", "none"):
                backend.fp32_precision = "ieee"
        yield


def _set_precisions(precisions: list[tuple[Any, str]]) -> None:
    for backend, precision in precisions:
        if backend.fp32_precision != precision:
            backend.fp32_precision = "none"  # inherits, which may be how the user had it
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision
