"""A failed guard stops the answer even in a runtime that lets its node pass."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import exporter
from tests.support import ramp

PROGRAMS = [
    "lambda x: (x * 2, x.sum(), x.double()[:, None]) if x.shape[0] % 4 == 0 else x",
    "lambda x: (x * 2, x.sum()) if x.sum() > 0 else x",
    "lambda x: (torch.cond(x[0] < 0, lambda x: x[x < -2].squeeze().sum(0), torch.sum, (x,)),)",
]


def lenient(model):
    """As OpenVINO runs it."""

    def pass_guards(graph):
        for node in graph.node:
            for attribute in node.attribute:
                pass_guards(attribute.g)
            if node.name.startswith("requires "):
                node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))

    pass_guards(model.graph)
    return lambda x: ReferenceEvaluator(model).run(None, {"x": x})


def openvino(model):
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU")
    return lambda x: list(compiled(x).values())


@pytest.mark.parametrize("runtime", [lenient, pytest.param(openvino, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("source", PROGRAMS)
def test_every_float_output_is_nan(source, runtime):
    program = eval(source, {"torch": torch})
    run = runtime(exporter.export(program, (ramp(4),), dynamic_shapes=[{0: "n"}], verify=False).model_proto)
    for actual, expected in zip(run(ramp(8).numpy()), program(ramp(8)), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert all(np.isnan(output).all() for output in run(-ramp(3).numpy()))
