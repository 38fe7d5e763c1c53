"""A new target is one file."""

import pytest
import torch

import exporter
from exporter.graph.rewriting import apply_rules, rule
from exporter.passes.target import GraphPass, Target
from tests.support import op_counts


def target_with(floor):
    @rule("Relu")
    def relu_as_max(build, node, x):
        return build("Max", x, floor)

    without_relu = GraphPass("without relu", lambda model: apply_rules(model, [relu_as_max]))
    return Target(name="toy", kernels=[("cpu",)], opsets=range(18, 20), default_opset=19, optimizations=[without_relu])


def test_its_pass_and_its_opset_reach_the_file():
    exported = exporter.export(torch.relu, (torch.randn(5),), target=target_with(0))
    assert "Relu" not in op_counts(exported)
    assert "opset 19, target toy" in str(exported.report)
    assert exported.report.validation.status == "passed"


def test_blame_names_its_pass():
    with pytest.raises(exporter.ValidationError, match="pass 'without relu'; optimize=False avoids it"):
        exporter.export(torch.relu, (torch.randn(5),), target=target_with(1))


def test_an_opset_that_it_lacks_is_refused():
    with pytest.raises(exporter.InvalidInputError, match="choose from 18 to 19"):
        exporter.export(torch.relu, (torch.randn(5),), target=target_with(0), opset_version=21)
