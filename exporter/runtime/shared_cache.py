"""Running a decoder with its cache on the device, and in one buffer where the graph can add to it in place."""

from __future__ import annotations

import os
from collections.abc import Mapping

import onnx_ir as ir
import torch

from exporter.files.reading import read_model
from exporter.interface.caches import PAST
from exporter.runtime.runner import Runner

_PAST_INPUTS = {3: 1, 4: 2}  # of GroupQueryAttention, each with the output that extends it


class DecoderRunner(Runner):
    def __init__(self, path: str | os.PathLike[str], provider: str = "auto") -> None:
        super().__init__(path, provider)
        presents = caches_updated_in_place(read_model(path))
        # Where ONNX Runtime has to copy the inputs to the device, it cannot write to them.
        is_usable = self._session.device.type == self.provider
        is_whole = presents.keys() == {name for name in self.signature.slots if name.startswith(PAST)}
        self._onto = {present: past for past, present in presents.items()} if is_usable and is_whole else {}

    def on_device(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """For what every step is given, such as an encoder's output, so that it is uploaded once."""
        return {name: tensor.to(self._session.device) for name, tensor in tensors.items()}

    def step(self, feeds: Mapping[str, torch.Tensor], length: int) -> dict[str, torch.Tensor]:
        """Run up to `length` tokens in all. The results stay on the device, wherever the feeds are.

        The cache among them may be the one given, with room to spare.
        """
        roomy = {name: _with_room(feeds[name], length) for name in self._onto.values()}
        tensors = self.signature.checked({**feeds, **roomy})
        if not self._onto:
            self.signature.warn_of_assumptions(tensors)
        return self._session.run(tensors, self._onto)


def _with_room(cache: torch.Tensor, length: int) -> torch.Tensor:
    capacity = cache.shape[2]
    return cache if length <= capacity else torch.nn.functional.pad(cache, (0, 0, 0, 2 * length - capacity))


def caches_updated_in_place(model: ir.Model) -> dict[str, str]:
    """For each input that GroupQueryAttention alone reads as its past, the output that may share its buffer.

    Nothing reads such an input's length, so the buffer may be longer than the tokens in it.
    """
    pairs = {}
    for past in model.graph.inputs:
        if len(past.uses()) != 1 or past.is_graph_output():
            continue
        ((node, index),) = past.uses()
        if node.op_type == "GroupQueryAttention" and _PAST_INPUTS.get(index, len(node.outputs)) < len(node.outputs):
            present = node.outputs[_PAST_INPUTS[index]]
            if present.is_graph_output() and not present.uses() and node.graph is model.graph:
                pairs[str(past.name)] = str(present.name)
    return pairs
