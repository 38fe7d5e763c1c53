"""What eager PyTorch computes at each step of a captured program."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from exporter.capture.capturing import Captured, Weight
from exporter.interface import Interface, Port
from exporter.lowering.interpreter import origin_of
from exporter.origin import Origin
from exporter.pytree import PyTree
from exporter.validation.comparison import Comparison, Tolerance
from exporter.validation.eager import Eager, Outcome
from exporter.validation.error_analysis import explain, rerun
from exporter.validation.inputs import Inputs
from exporter.validation.report import Check

_SUSPECTS = 64  # differing steps that share one search for innocent causes


class Steps:
    def __init__(self, captured: Captured, inputs: Inputs) -> None:
        self._captured = captured
        self._inputs = inputs
        self.graph = captured.program.graph
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        self.nodes = {_name_of(node): node for node in calls if isinstance(node.meta.get("val"), torch.Tensor)}

    @property
    def outputs(self) -> list[str | None]:
        """For each of the model's outputs, the step whose result it is, unless something wrote over that."""
        results = self.graph.output_node().args[0][: len(self._captured.output_names)]
        written = self.writes_read_by("output")
        are_steps = (isinstance(node, torch.fx.Node) and f"output:{node.name}" not in written for node in results)
        return [_name_of(node) if is_step else None for node, is_step in zip(results, are_steps, strict=True)]

    @functools.cached_property
    def fed_by_inputs(self) -> set[torch.fx.Node]:
        """The nodes that depend on the elements of an input."""
        placeholders = zip(self.graph.find_nodes(op="placeholder"), self._captured.sources, strict=True)
        fed = {node for node, source in placeholders if not isinstance(source, Weight)}
        for node in self.graph.nodes:
            if not fed.isdisjoint(node.all_input_nodes) and not isinstance(node.meta.get("val"), torch.SymInt):
                fed.add(node)
        return fed

    def origin(self, step: str) -> Origin:
        return origin_of(_call_of(self.nodes[step]), None)

    def values(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """The result of each named step. "step:operand" names an operand as that step finds it."""
        return {name: value for (call, name), value in self._run(names).values.items() if call == 1}

    def first_divergence(self, actual: Mapping[str, torch.Tensor], tolerance: Tolerance) -> Check | None:
        """The first of these steps whose value in the file is not eager's, by more than rounding explains."""
        expected = self._run([name for name in self.nodes if name in actual])
        differing = _differing(actual, expected, tolerance)
        while suspects := dict(itertools.islice(differing, _SUSPECTS)):
            names = [name for _, name in suspects]
            explain(suspects, functools.partial(rerun, functools.partial(self._run, names), tolerance), expected)
            for (_, name), comparison in suspects.items():
                if comparison.wrong_elements:
                    return comparison.check(name)
        return None

    def writes_read_by(self, step: str) -> dict[str, str]:
        """For each operand of a step that was written to after it was made: the step that last wrote to it."""
        reader = self._call_named(step)
        writers = [node for node in self.nodes.values() if is_write(node) and node < reader]
        return {
            f"{reader.name}:{operand.name}": writer.name
            for operand in reader.all_input_nodes
            for writer in writers
            if writer > operand and _storage_of(operand) is _storage_of(writer) is not None
        }

    def between(self, checked: Collection[str], step: str) -> list[str]:
        """The steps that lead from the checked ones to this one, in order."""
        found = set(self._call_named(step).all_input_nodes)
        for node in reversed(self.graph.nodes):
            if node in found and _name_of(node) not in checked:
                found.update(node.all_input_nodes)
        return [name for name, node in self.nodes.items() if node in found and name not in checked]

    def _call_named(self, step: str) -> torch.fx.Node:
        return self.graph.output_node() if step == "output" else _call_of(self.nodes[step])

    def _run(self, names: Collection[str], *how: Any, **options: Any) -> Outcome:
        def replay(*args: Any, **kwargs: Any) -> list[Any]:
            given = dict(PyTree.of((args, kwargs)).leaves())
            interpreter = _Recording(self._captured.program.graph_module, names)
            interpreter.run(
                *(one.tensor if isinstance(one, Weight) else given[one.path] for one in self._captured.sources)
            )
            return [interpreter.recorded[name] for name in names]

        return Eager(replay, Interface((), tuple(map(Port, names)))).run(self._inputs, *how, **options)


class _Recording(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, names: Collection[str]) -> None:
        super().__init__(module)
        self.recorded: dict[str, Any] = dict.fromkeys(names)

    def run_node(self, n: torch.fx.Node) -> Any:
        if n.op == "call_function" and getattr(n.target, "__name__", "").startswith("_assert"):
            return None  # about the example's sizes and dtypes, which a replay may leave on purpose
        for operand in n.all_input_nodes:
            self._record(f"{n.name}:{operand.name}", self.env[operand])
        result = super().run_node(n)
        self._record(_name_of(n), result)
        return result

    def _record(self, name: str, value: Any) -> None:
        if name in self.recorded:
            self.recorded[name] = value.clone() if isinstance(value, torch.Tensor) else value


def is_write(node: torch.fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _call_of(node: torch.fx.Node) -> torch.fx.Node:
    """The call that a step stands for: itself, or the one whose results it picks from."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _name_of(node: torch.fx.Node) -> str:
    """As the lowering names the step's value."""
    return f"{node.args[0]}.{node.args[1]}" if node.target is operator.getitem else node.name


def _storage_of(node: torch.fx.Node) -> torch.UntypedStorage | None:
    fake = node.meta.get("val")
    return fake.untyped_storage() if isinstance(fake, torch.Tensor) else None


def _differing(
    actual: Mapping[str, torch.Tensor], expected: Outcome, tolerance: Tolerance
) -> Iterator[tuple[tuple[int, str], Comparison]]:
    for (call, name), wanted in expected.values.items():
        if call == 1 and name in actual:
            # Inside a graph, a value may be held in a wider type than eager's, for want of a kernel.
            comparison = Comparison(actual[name].to(wanted.dtype), wanted, tolerance, (call, name) in expected.random)
            if comparison.wrong_elements:
                yield (call, name), comparison
