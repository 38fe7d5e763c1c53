"""A model in training or evaluation mode for the length of an export."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def training_mode(model: object, mode: bool | None) -> Iterator[None]:
    """Afterwards each module is back in its own mode. None changes nothing."""
    if mode is None or not isinstance(model, torch.nn.Module):
        yield
        return
    before = {module: module.training for module in model.modules() if hasattr(module, "training")}
    try:
        with contextlib.suppress(NotImplementedError):  # from the module of an ExportedProgram, which has no mode
            model.train(mode)
        yield
    finally:
        for module, training in before.items():
            module.training = training
