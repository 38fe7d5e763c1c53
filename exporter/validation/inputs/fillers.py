"""Other values for an input such as `torch.zeros(1, 3, 224, 224)`, on which many wrong files give the right answer."""

from __future__ import annotations

import torch

from exporter.validation.inputs.resizing import generator_for, laid_out_like

_IDS = 16  # few vocabularies are smaller


def is_filler(name: str, example: torch.Tensor) -> bool:
    if not example.numel() or example.layout != torch.strided or "mask" in name:
        return False
    first = example[(0,) * example.dim()]
    if example.numel() == 1:
        return first.item() in (0, 1)
    return "position" not in name and torch.equal(example, first.expand_as(example))  # a jump starts another text


def varied(name: str, filler: torch.Tensor, cautious: bool, greatest: int | None) -> torch.Tensor:
    """Random numbers near a filler's one, and of its sign if it has one. Cautious integers stay within 0 and 1.

    `greatest` is the bound of an input that is an index.
    """
    generator, number = generator_for(name, filler.shape), filler[(0,) * filler.dim()].item()

    def integers(low: int, high: int) -> torch.Tensor:
        high = high if greatest is None else max(low, min(high, greatest))
        values = torch.empty(filler.shape, dtype=filler.dtype, device="cpu").random_(low, high + 1, generator=generator)
        values.view(-1)[-1] = low if number == high else high  # so that even one element differs
        return values

    if filler.is_floating_point() or filler.is_complex():
        dtype = torch.complex64 if filler.is_complex() else torch.float32
        noise = torch.rand(filler.shape, dtype=dtype, generator=generator, device="cpu")
        if filler.numel() == 1:
            values = noise.div_(2).add_(0.25)
        else:
            values = noise.add_(0.5).mul_(number) if number else noise if cautious else noise.mul_(2).sub_(1)
    elif filler.dtype == torch.bool or (cautious and number in (0, 1)):
        values = integers(0, 1)
    elif filler.dtype == torch.uint8 and not cautious:
        values = integers(0, 255)
    elif number in (0, 1):
        values = integers(int(number), 3 if filler.numel() == 1 else _IDS - 1)
    else:  # a length or an id, of which a smaller one is as valid
        values = integers(*sorted((int(min(number, 2**62) / 2), int(min(number, 2**62)))))
    return laid_out_like(filler, values)


def padded(name: str, example: torch.Tensor) -> torch.Tensor | None:
    """A mask of ones with some padding, or a file that ignores the mask would pass. None for any other input."""
    if "mask" not in name or example.dim() != 2 or example.shape[1] < 2 or not len(example) or not (example == 1).all():
        return None
    values = torch.ones(example.shape, device="cpu")
    values[-1, -max(values.shape[1] // 3, 1) :] = 0
    return laid_out_like(example, values)
