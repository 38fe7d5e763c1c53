"""What a lossy file costs: how far its outputs are from the original model's, in each output's own terms."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

Pair = tuple[str, torch.Tensor, torch.Tensor]  # an output's name, the original's values and the file's


@dataclasses.dataclass(frozen=True)
class Loss:
    """Means over the output's vectors. A figure is None where it does not apply, or where the file's is not finite."""

    output: str
    kl: float | None = None  # of the file's distribution from the original's
    same_top: float | None = None
    cosine: float | None = None
    error: float | None = None  # the norm of the difference, over the original's
    value: float | None = None  # what a budget holds
    is_over_tokens: bool = False  # so that is the KL divergence

    @property
    def spent(self) -> float:
        return math.inf if self.value is None else self.value

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.output}: not finite, or of another shape"
        if self.cosine is None:
            return f"{self.output}: {self.value:.1%} of the elements differ"
        figures = [] if self.is_over_tokens else [f"cosine {self.cosine:.6f}"]
        if self.kl is not None:
            figures.append(f"KL {self.kl:.3g}, the same top choice in {self.same_top:.1%}")
        return f"{self.output}: {', '.join(figures)}"


def losses_of(pairs: Iterable[Pair], vocabularies: Collection[object]) -> list[Loss]:
    """One for each floating-point output. Integers count only in a model that gives nothing else."""
    figures, over_tokens = collections.defaultdict[str, list[dict[str, torch.Tensor]]](list), set()
    for name, expected, actual in pairs:
        figures[name] += [_figures(name, expected, actual)] if expected.shape == actual.shape else []
        if "logits" in name and expected.ndim and expected.shape[-1] in vocabularies:
            over_tokens.add(name)
    losses = [_summed(name, found, name in over_tokens) for name, found in figures.items() if found]
    real = [loss for loss in losses if "cosine" in figures[loss.output][0]]
    # A size that depends on values, such as a number of detections, may rightly differ.
    return real or losses or [Loss(name) for name in figures]


def _summed(name: str, batches: Sequence[Mapping[str, torch.Tensor]], is_over_tokens: bool) -> Loss:
    means = {key: torch.cat([batch[key] for batch in batches]).mean().item() for key in batches[0]}
    if "differs" in means:
        return Loss(name, value=means["differs"])
    if not all(map(math.isfinite, means.values())):
        return Loss(name)
    error = math.sqrt(means["difference"] / means["expected"]) if means["expected"] else float(means["difference"] > 0)
    gain = math.sqrt(means["actual"] / means["expected"]) if means["expected"] else 1 + error
    is_over_tokens &= "kl" in means
    # A cosine is blind to scale. An error of the same size in the direction would cost as much as this.
    value = means["kl"] if is_over_tokens else max(1 - means["cosine"], (1 - gain) ** 2 / 2)
    return Loss(name, means.get("kl"), means.get("same_top"), means["cosine"], error, max(value, 0), is_over_tokens)


def _figures(name: str, expected: torch.Tensor, actual: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each vector: along the last axis, or all of an image's features."""
    if not expected.is_floating_point():
        return {"differs": (expected != actual).double().flatten()}
    width = expected[0].numel() if expected.ndim > 3 else expected.shape[-1] if expected.ndim else 1
    hidden = expected <= torch.finfo(actual.dtype).min  # a masked logit, which half precision may make -inf
    is_counted = (expected.isfinite() & ~hidden).reshape(-1, width if width > 1 else expected.numel())
    wanted, got = (tensor.double().reshape(is_counted.shape).where(is_counted, 0) for tensor in (expected, actual))
    is_equal = (wanted == got).all(-1)  # zeros have no angle
    figures = {
        "cosine": torch.cosine_similarity(wanted, got, eps=1e-300).where(~is_equal, 1),
        "expected": wanted.square().sum(-1),
        "actual": got.square().sum(-1),
        "difference": (wanted - got).square().sum(-1),
    }
    if "logits" not in name or expected.shape[-1:] != (width,) or width == 1:
        return figures
    wanted, got = (logits.where(is_counted, -1e30).log_softmax(-1) for logits in (wanted, got))
    same_top = (wanted.argmax(-1) == got.argmax(-1)).double()
    return figures | {"kl": (wanted.exp() * (wanted - got)).sum(-1), "same_top": same_top}
