"""The PyTorch model behind a file, as something to time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from exporter.capture.names import modules_of
from exporter.errors import InvalidInputError
from exporter.interface.metadata import Interface
from exporter.isolation.python_state import PythonState
from exporter.isolation.randomness import private_randomness
from exporter.runtime.trees import build_results

Model = Callable[..., object]


@contextlib.contextmanager
def eager_call(model: Model, interface: Interface, feeds: Mapping[str, torch.Tensor]) -> Iterator[Callable[[], None]]:
    """The call on a file's inputs, on the model's own device. The model is afterwards as it was."""
    root = modules_of(model)
    plain = (member for module in root.modules() for member in vars(module).values() if torch.is_tensor(member))
    weights = [*root.parameters(), *root.buffers(), *plain]
    device = weights[0].device if weights else torch.device("cpu")
    args, kwargs = _arguments(model, interface, {name: tensor.to(device, copy=True) for name, tensor in feeds.items()})

    def run() -> None:
        try:
            with torch.no_grad():
                model(*args, **kwargs)
        except Exception as error:  # the user's code fails in any way
            cause = str(error).strip().partition("\n")[0]
            raise InvalidInputError(
                f"on the file's inputs, the model raises {type(error).__name__}: {cause}"
            ) from error
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    with private_randomness(), _elements_restored(weights):
        state = PythonState(root, model, everything=True)
        try:
            with state.watched():  # once, since that slows it
                run()
            yield run
        finally:
            state.restore()


@contextlib.contextmanager
def _elements_restored(tensors: list[torch.Tensor]) -> Iterator[None]:
    """From copies, since watching for writes would slow the model."""
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            if tensor.layout == torch.strided and not torch.equal(tensor.cpu(), copy):
                tensor.data.copy_(copy)


def _arguments(model: Model, interface: Interface, tensors: Mapping[str, torch.Tensor]) -> Any:
    if interface.arguments is not None:
        values = {
            port.name: _PYTHON_VALUE[port.kind](tensors[port.name]) for port in interface.inputs if port.name in tensors
        }
        return build_results(interface.arguments, values)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return ((), tensors) if takes_any or tensors.keys() <= parameters.keys() else (tuple(tensors.values()), {})


_PYTHON_VALUE: dict[str, Callable[[torch.Tensor], object]] = {
    "tensor": lambda tensor: tensor,
    "number": torch.Tensor.item,
    "complex": torch.view_as_complex,
}
