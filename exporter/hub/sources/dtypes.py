"""Casting a model as transformers would have loaded it. Never imports transformers."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

# The attributes in which a model of transformers lists the modules that it keeps in float32.
_KEPT = {
    torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
}


def cast_model(model: torch.nn.Module, dtype: torch.dtype, *, buffers: bool = True) -> None:
    """In place. Those modules overflow or lose positions in half precision, as a rotary embedding's frequencies do."""
    kept = [(tensor, tensor.data) for tensor in _float32_parameters(model, dtype)]
    kept_buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not buffers or (dtype in _KEPT and name.endswith("inv_freq") and _is_of_transformers(module))
    ]
    model.to(dtype)
    for tensor, values in kept:
        tensor.data = values.float()
    for module, name, buffer in kept_buffers:
        setattr(module, name, buffer)


def float32_modules(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    """The names of those that transformers keeps in float32."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, owner, pattern in _patterns(model, dtype)
        for name, _ in owner.named_modules()
        if pattern.search(name)
    ]


def _float32_parameters(model: torch.nn.Module, dtype: torch.dtype) -> list[torch.Tensor]:
    patterns = _patterns(model, dtype)
    return [
        tensor for _, owner, pattern in patterns for name, tensor in owner.named_parameters() if pattern.search(name)
    ]


def _patterns(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, torch.nn.Module, re.Pattern[str]]]:
    for path, module in model.named_modules():
        globs = [glob for attribute in _KEPT.get(dtype, ()) for glob in getattr(module, attribute, None) or ()]
        if globs and _is_of_transformers(module):
            yield path, module, re.compile("|".join(glob.replace("*", ".*") for glob in globs))


def _is_of_transformers(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("transformers") for base in type(module).__mro__)
