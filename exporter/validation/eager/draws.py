"""The same random numbers for eager PyTorch and for the file, so that their values can be compared.

Both sides read the n-th draw of a call from one table of noise, and make other distributions from it alike.
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch

from exporter.graph.origin import Origin
from exporter.validation.eager.ops import Arithmetic, name_of
from onnx_ops.core.arguments import bind, formals_of
from onnx_ops.torch_internals import OpOverload, schema_of

# "paired" reads the table. "free" draws from a private generator and marks the results as random; "repeated" does not.
Mode = Literal["paired", "free", "repeated"]
Noise = Literal["uniform", "normal", "other"]

_TABLE = 1 << 16
_STRIDE = 7919  # how far apart in the table two draws start
_NOISE_OF_NODE: dict[str, Noise] = {
    "RandomUniform": "uniform",
    "RandomUniformLike": "uniform",
    "RandomNormal": "normal",
    "RandomNormalLike": "normal",
    "Bernoulli": "other",
    "Multinomial": "other",
}
# These keep an element where the noise is at least p, and eager's kernels where it is below 1 - p.
_DROPS_OUT = re.compile(r"dropout|lstm|gru|rnn")


class Draws:
    """Runs the random ops of an eager run without touching the generators that other threads use."""

    def __init__(self, mode: Mode, seed: int) -> None:
        self.mode = mode
        self.made: list[Noise] = []  # in the current call
        self.any_derived = False  # from noise, by a formula that another exporter need not share
        self._seed = seed if mode == "free" else 0
        self._private: dict[torch.device, torch.Generator] = {}
        self._borrowed: list[tuple[torch.Generator, torch.Tensor]] = []

    def run(
        self, arithmetic: Arithmetic, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> tuple[object, bool]:
        """The op's result, and whether it is random."""
        named = bind(op, args, kwargs)
        seeded = _with_generator(op)
        if seeded is None:  # attention and recurrent layers draw only for their dropout
            drew = named.get("train") is not False and any(named.get(name) for name in ("p", "dropout", "dropout_p"))
            if drew and self._seed:  # it reads the global generator, which every run finds in the same state
                torch.rand(self._seed, device=args[0].device)
            self.made += ["other"] * (drew or name_of(op).startswith("rand"))
            return arithmetic(op, args, kwargs), drew and self.mode == "free"
        if (given := named.get("generator")) is not None:
            self._borrowed.append((given, given.get_state()))
        if given is None or (self.mode == "free" and self._seed):
            place = next(at for at, formal in enumerate(formals_of(seeded)) if formal.name == "generator")
            private = self._generator_for(named)
            if place < len(args):
                args = (*args[:place], private, *args[place + 1 :])
            else:
                kwargs = kwargs | {"generator": private}
        result = arithmetic(seeded, args, kwargs)
        if named.get("training") is False:
            return result, False
        distribution = name_of(op).rstrip("_").removesuffix("_like")
        noise, formula = _formula_for(distribution, named, result)
        self.any_derived |= distribution not in ("rand", "uniform", "randn", "normal")
        if formula and self.mode == "paired":
            shape = named["self"].shape if name_of(op) == "multinomial" else result.shape
            places = torch.arange(math.prod(shape), device="cpu") + _STRIDE * self.made.count(noise)
            result.copy_(formula(_table(noise)[places % _TABLE].double().view(shape).to(result.device)))
        self.made.append(noise)
        return result, self.mode == "free"

    def undo(self) -> None:
        for generator, state in reversed(self._borrowed):
            generator.set_state(state)

    def _generator_for(self, named: dict[str, Any]) -> torch.Generator:
        devices = (operand.device for operand in named.values() if isinstance(operand, torch.Tensor))
        device = torch.device(named.get("device") or next(devices, "cpu"))
        if device not in self._private:
            self._private[device] = torch.Generator(device).manual_seed(self._seed)
        return self._private[device]


def has_random_ops(model: ir.Model) -> bool:
    return any(_random_nodes(model))


def can_be_paired(model: ir.Model, made: Sequence[Noise]) -> bool:
    """Whether the file makes the draws that one eager call made, each of them exactly once."""
    nodes = list(_random_nodes(model))
    kinds = [_NOISE_OF_NODE.get(node.op_type, "other") if node.graph is model.graph else "other" for node in nodes]
    return "other" not in kinds and collections.Counter(kinds) == collections.Counter(made)


def with_paired_draws(model: ir.Model) -> ir.Model:
    """A copy of the model that reads its noise from the table."""
    model, counts = model.clone(), collections.Counter[Noise]()
    for node in list(_random_nodes(model)):
        noise = _NOISE_OF_NODE[node.op_type]
        _read_from_table(model.graph, node, noise, counts[noise])
        counts[noise] += 1
    return model


def _random_nodes(model: ir.Model) -> Iterator[ir.Node]:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for node in (node for graph in graphs for node in graph.all_nodes()):
        if node.op_type in _NOISE_OF_NODE:
            yield node
        elif node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
            flag = ir.convenience.get_const_tensor(training)
            if flag is None or flag.numpy().any():
                yield node


def _read_from_table(graph: ir.Graph, node: ir.Node, noise: Noise, ordinal: int) -> None:
    tape, attributes = ir.tape.Tape(), node.attributes

    def constant(value: int | list[int] | np.ndarray) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(value)})

    table = _table(noise).roll(-_STRIDE * ordinal).double()
    if noise == "normal":
        table = attributes.get_float("mean", 0.0) + attributes.get_float("scale", 1.0) * table
    else:
        low, high = attributes.get_float("low", 0.0), attributes.get_float("high", 1.0)
        table = low + (high - low) * (1 - table if _DROPS_OUT.search(Origin.of(node).op) else table)
    shape = tape.op("Shape", node.inputs) if node.inputs else constant(list(attributes.get_ints("shape", ())))
    count = tape.op("ReduceProd", [shape], {"keepdims": 0})
    places = tape.op("Mod", [tape.op("Range", [constant(0), count, constant(1)]), constant(_TABLE)])
    values = tape.op("Reshape", [tape.op("Gather", [constant(table.numpy()), places]), shape], {"allowzero": 1})
    if node.inputs and "dtype" not in attributes:
        values = tape.op("CastLike", [values, node.inputs[0]])
    else:
        values = tape.op("Cast", [values], {"to": attributes.get_int("dtype", ir.DataType.FLOAT.value)})
    for place, new in enumerate(tape.nodes):
        new.name = new.outputs[0].name = f"{node.outputs[0].name}.noise_{place}"
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [values])


@functools.cache
def _table(noise: Noise) -> torch.Tensor:
    """No entry is a round number, so none lies on a threshold."""
    order = torch.randperm(_TABLE, generator=torch.Generator().manual_seed(len(noise)), device="cpu")
    uniform = (order.float() + 0.5) / _TABLE
    return torch.special.ndtri(uniform) if noise == "normal" else uniform


@functools.cache
def _with_generator(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and a generator."""

    def formals(overload: OpOverload) -> set[tuple[str, str]]:
        return {(formal.name, str(formal.type)) for formal in schema_of(overload).arguments}

    packet, wanted = op.overloadpacket, formals(op) | {("generator", "Optional[Generator]")}
    return next((overload for name in packet.overloads() if formals(overload := getattr(packet, name)) == wanted), None)


def _formula_for(
    name: str, named: dict[str, Any], result: object
) -> tuple[Noise, Callable[[torch.Tensor], torch.Tensor] | None]:
    """How the op library makes this distribution from noise."""
    if not isinstance(result, torch.Tensor) or result.is_complex():
        return "other", None
    match name:
        case "randn" | "normal":
            return "normal", lambda noise: named.get("mean", 0) + named.get("std", 1) * noise.to(result.dtype).double()
        case "rand" | "uniform":
            low, high, steps = named.get("from", 0), named.get("to", 1), 2 / torch.finfo(result.dtype).eps
            return "uniform", lambda noise: low + (high - low) * (noise * steps).floor() / steps
        case "bernoulli":
            chance = named.get("p", named["self"])
            return "uniform", lambda noise: noise < chance
        case "exponential":
            return "uniform", lambda noise: -(1 - noise).log() / named["lambd"]
        case "randint" if named["high"] - named.get("low", 0) <= 2**32:
            low = named.get("low", 0)
            return "uniform", lambda noise: (noise * (named["high"] - low)).long() + low
        case "randperm" if named["n"] <= _TABLE:
            return "uniform", lambda noise: noise.argsort(descending=True)
        case "multinomial" if named["num_samples"] == 1 or not named["replacement"]:
            return "uniform", lambda noise: (named["self"] / -(1 - noise).log()).topk(named["num_samples"]).indices
    return "other", None
