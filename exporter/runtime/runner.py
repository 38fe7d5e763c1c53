"""An ONNX model as a callable that behaves like the module it came from."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError, ProviderError
from exporter.files.reading import read_model
from exporter.files.weight_inputs import with_weights_as_inputs
from exporter.graph.guards import failed_guard
from exporter.interface.assignments import patched
from exporter.interface.metadata import UPDATED, Interface, Port
from exporter.runtime.initial_state import InitialState
from exporter.runtime.providers import choose_provider
from exporter.runtime.session import Session, Source
from exporter.runtime.signature import Signature, listed
from exporter.runtime.trees import bind, build_results, check_trees
from onnx_ops.core.arguments import leaves


def load(path: str | os.PathLike[str], provider: str = "auto") -> Runner:
    """Load an ONNX file, whoever exported it, as a callable that takes and returns torch tensors.

    `provider` is "cpu", "cuda" or "cuda:N" (which never fall back), or "auto" for CUDA where it works and else the CPU.
    """
    return Runner(path, provider)


class Runner:
    """Call it as the model was called in the export, or with its tensors in order, or with them by input name.

    A call changes the caller's tensors and containers as the model does, and carries mutated buffers to the next call.
    """

    def __init__(
        self, source: Source, provider: str = "auto", *, graph_optimizations: bool = True, arena: bool = True
    ) -> None:
        """`graph_optimizations` are ONNX Runtime's own. With an `arena` it keeps its host memory between runs."""
        model = source if isinstance(source, ir.Model) else read_model(source)
        self.runs_on = choose_provider(provider)  # with the index of its GPU
        self.provider = self.runs_on.partition(":")[0]
        self.interface = Interface.of(model)
        check_trees(self.interface)
        self.signature = Signature(model, self.interface)
        self._state_names = [port.name for port in self.interface.state]
        self._initial = InitialState(model, self._state_names)
        if is_fed := self._initial.is_most_of_model:  # a session would hold the defaults for good
            source = with_weights_as_inputs(model, self._state_names, keep_values=False)
        self._session = Session(
            source, self.runs_on, graph_optimizations=graph_optimizations, arena=arena, memory_pattern=not is_fed
        )
        if is_fed:  # a graph is full of cycles, and keeps mapped what has been read of its file
            del model, source
            gc.collect()

    @functools.cached_property
    def _state(self) -> dict[str, torch.Tensor]:
        return self._defaults(self._state_names)

    def _defaults(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self._initial.read(name, self._session.device) for name in names}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        given, form = bind(self.interface, args, kwargs)
        feeds = self.signature.checked(given)
        targets = {name: _updatable(name, given) for name in self.interface.mutated_inputs if name in given}
        with _failed_guards_as_input_errors():
            outputs = self._session.run(self._state | feeds)
        self.signature.warn_of_assumptions(feeds)
        self._state = {name: outputs[name + UPDATED] for name in self._state}
        for name, target in targets.items():
            _write_back(target, outputs[name + UPDATED])
        device = self._device_for_results(feeds)
        ports = (*self.interface.outputs, *self.interface.assigned)
        results = {port.name: _from_port(port, _moved(outputs[port.name], device)) for port in ports}
        if self.interface.patch is not None and form is not None:
            patched((args, kwargs), self.interface.patch, lambda tree: build_results(tree, results, (args, kwargs)))
        if self.interface.results is not None:
            return build_results(self.interface.results, results, (args, kwargs))
        in_order = tuple(results[port.name] for port in self.interface.outputs)
        return in_order[0] if len(in_order) == 1 else in_order

    def run(self, feeds: Mapping[str, object], *, warn: bool = True) -> dict[str, Any]:
        """Every graph output by name, a sequence as a list. Reads no carried state, and changes nothing."""
        tensors = self.signature.checked(feeds)
        defaults = self._defaults(name for name in self._state_names if name not in tensors)
        with _failed_guards_as_input_errors() if warn else contextlib.nullcontext():
            outputs = self._session.run(defaults | tensors)
        if warn:
            self.signature.warn_of_assumptions(tensors)
        device = self._device_for_results(tensors)
        return {name: _moved(output, device) for name, output in outputs.items()}

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """A copy of the mutated buffers, as the next call will see them."""
        return {port.name: _from_port(port, self._state[port.name].clone()) for port in self.interface.state}

    @state.setter
    def state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copies these in, and leaves the rest as it is."""
        if unknown := [name for name in tensors if name not in self._state]:
            raise InvalidInputError(f"the model has no state {listed(unknown, 3)}; it has {listed(self._state, 3)}")
        given = {name: torch.as_tensor(tensor).detach() for name, tensor in tensors.items()}
        given = {
            name: torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            for name, tensor in given.items()
        }
        for name, new in given.items():
            old = self._state[name]
            if new.shape != old.shape or not torch.can_cast(new.dtype, old.dtype):
                forms = [f"{tensor.dtype} of shape {list(tensor.shape)}" for tensor in (old, new)]
                raise InvalidInputError(f"state {name!r} must be {forms[0]}, not {forms[1]}")
        self._state |= {name: torch.empty_like(self._state[name]).copy_(new) for name, new in given.items()}

    def reset(self) -> None:
        """Put the mutated buffers back to their values at the time of the export."""
        vars(self).pop("_state", None)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {self.signature.slots[port.name]}" for port in self.interface.inputs)
        return f"<Runner on {self.provider}: ({inputs}) -> {', '.join(port.name for port in self.interface.outputs)}>"

    def _device_for_results(self, feeds: Mapping[str, torch.Tensor]) -> torch.device:
        """Where the inputs are. As in PyTorch, a tensor on a GPU outranks one on the host."""
        devices = [tensor.device for tensor in leaves(list(feeds.values()))] or [self._session.device]
        return max(devices, key=lambda device: device.type != "cpu")


def _moved(output: Any, device: torch.device) -> Any:
    return [item.to(device) for item in output] if isinstance(output, list) else output.to(device)


def _from_port(port: Port, tensor: torch.Tensor) -> Any:
    if port.kind == "number":
        return tensor.item()
    if port.kind == "complex":
        return torch.view_as_complex(tensor.contiguous()) if tensor.numel() else torch.complex(*tensor.unbind(-1))
    return tensor


def _updatable(name: str, given: Mapping[str, object]) -> torch.Tensor:
    target = given[name]
    if not isinstance(target, torch.Tensor):
        raise InvalidInputError(f"the model updates input {name!r} in place, so it must be a torch tensor")
    if target.numel() and any(step == 0 and size > 1 for size, step in zip(target.shape, target.stride(), strict=True)):
        raise InvalidInputError(f"the model updates input {name!r} in place, so it cannot be an expanded tensor")
    for other, tensor in given.items():
        if other != name and isinstance(tensor, torch.Tensor) and _overlap(target, tensor):
            raise InvalidInputError(
                f"the model updates input {name!r} in place, and input {other!r} shares its memory; "
                "the file treats them as separate, so pass a clone"
            )
    return target


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    return first.data_ptr() < span_of(second).stop and second.data_ptr() < span_of(first).stop


def span_of(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _write_back(target: torch.Tensor, update: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(torch.complex(*update.unbind(-1)) if target.is_complex() else update)


@contextlib.contextmanager
def _failed_guards_as_input_errors() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        if condition := failed_guard(str(error)):
            raise InvalidInputError(f"the model requires {condition}, which these inputs do not meet") from error
        raise
