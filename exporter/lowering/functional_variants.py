"""The functional variant of an op that writes: `add` for `add_` and for `add.out`."""

from __future__ import annotations

import dataclasses
import functools

import torch

from exporter.torch_internals import written_formals
from onnx_ops.core.arguments import formals_of
from onnx_ops.torch_internals import OpOverload, schema_of


@dataclasses.dataclass(frozen=True)
class Variant:
    target: OpOverload
    arguments: dict[str, str]  # the variant's name for each argument that it takes over
    destinations: tuple[str, ...]  # the arguments that receive its results
    is_out_form: bool


@functools.cache
def variant_of(target: OpOverload) -> Variant | None:
    arguments, written = schema_of(target).arguments, written_formals(target)
    name = target.overloadpacket.__name__
    is_out_form = all(argument.kwarg_only for argument in arguments if argument.name in written)
    if is_out_form:
        names, arguments = [name], [argument for argument in arguments if argument.name not in written]
    elif name.startswith("__i"):
        names = [f"__{name[3:]}"]
    elif name.endswith("_") and written == (arguments[0].name,):
        names = [name[:-1], f"{name}functional"]
    else:
        return None
    namespace = getattr(torch.ops, target.namespace)
    packets = [getattr(namespace, name) for name in names if hasattr(namespace, name)]
    candidates = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    for candidate in sorted(candidates, key=lambda candidate: len(formals_of(candidate))):
        if not written_formals(candidate) and (renamed := _match(arguments, candidate)) is not None:
            return Variant(candidate, renamed, written, is_out_form)
    return None


def _match(arguments: list[torch.Argument], candidate: OpOverload) -> dict[str, str] | None:
    """Positional arguments must agree in type. The candidate may have more keywords, such as `dtype`."""
    ours, theirs = ([a for a in some if not a.kwarg_only] for some in (arguments, schema_of(candidate).arguments))
    keywords = [argument.name for argument in arguments if argument.kwarg_only]
    if {a.name for a in ours} == {a.name for a in theirs}:  # `polygamma_` has them in another order
        ours, theirs = (sorted(some, key=lambda a: a.name) for some in (ours, theirs))
    if [str(a.type) for a in ours] != [str(a.type) for a in theirs]:
        return None
    if not set(keywords) <= {formal.name for formal in formals_of(candidate)}:
        return None
    return {a.name: b.name for a, b in zip(ours, theirs, strict=True)} | {name: name for name in keywords}
