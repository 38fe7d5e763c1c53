"""What holds for every export: its arguments, and what it leaves alone."""

import concurrent.futures
import copy
import gc
import inspect
import io
import random

import onnx
import pytest
import torch
from torch import nn

import exporter
from models import zoo
from tests.support import assert_exports, assert_same, ramp


@pytest.mark.parametrize("opset", range(11, 25))
def test_each_opset_is_honoured(opset):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.RMSNorm(4), nn.GroupNorm(1, 3))
    assert assert_exports(model, torch.randn(2, 3, 4), opset_version=opset).model.opset_imports[""] == opset


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 10}, "opset 10"),
        ({"opset_version": "21"}, "opset '21'"),
        ({"target": "tpu"}, "tpu"),
        ({"profile": True}, "profile"),
        ({"training": "yes"}, "training"),
        ({"dynamic_shape": None}, "no argument 'dynamic_shape'"),
        ({"custom_translation_table": {"relu": None}}, "custom_translation_table"),
        ({"kwargs": [1]}, "kwargs"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(options, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(torch.relu, (ramp(2),), **options)


def test_every_argument_of_the_peer_is_accepted_at_its_default():
    parameters = inspect.signature(torch.onnx.export).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
    assert_same(exporter.export(torch.relu, (ramp(2),), **defaults)(-ramp(2)), torch.zeros(2))


def test_saving_to_a_file_object_and_to_a_path_with_accents(tmp_path):
    model, file, path = nn.Linear(2, 2).eval(), io.BytesIO(), tmp_path / "mon modèle.onnx"
    exporter.export(model, (ramp(2),), file).save(path)
    assert file.getvalue() == path.read_bytes()
    onnx.checker.check_model(path, full_check=True)
    assert_same(exporter.load(path)(ramp(2)), model(ramp(2)))


def test_the_same_model_gives_the_same_bytes():
    example = zoo.load("bert", tiny=True)
    files = io.BytesIO(), io.BytesIO()
    for file in files:
        exporter.export(
            example.model, f=file, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, verify=False
        )
    assert files[0].getvalue() == files[1].getvalue()


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        random.random()
        return self.norm(x.add_(1)), self.dropout(x)


def test_the_module_its_inputs_and_the_random_state_are_left_alone():
    model, x = Restless(), torch.randn(4, 3)
    before = copy.deepcopy((model.state_dict(), x)), torch.get_rng_state(), random.getstate()
    with pytest.warns(UserWarning, match="training mode"):
        exporter.export(model, (x,))
    assert model.training
    assert random.getstate() == before[2]
    assert_same(((model.state_dict(), x), torch.get_rng_state()), before[:2], tolerance=0)
    model.norm.weight.untyped_storage().resize_(64)  # raises if the export has pinned the memory


def test_threads_export_at_once():
    models = [nn.Sequential(nn.Linear(3, width), nn.Tanh()).eval() for width in (2, 3, 4)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        exports = list(
            pool.map(lambda model: exporter.export(model, ramp(2, 3), dynamic_shapes=[{0: "n"}]), models * 2)
        )
    assert_same([exported(ramp(5, 3)) for exported in exports], [model(ramp(5, 3)) for model in models * 2])


def test_channels_last_costs_no_nodes():
    example = zoo.load("resnet50", tiny=True)
    images, counts = example.kwargs["pixel_values"], []
    for layout in (torch.contiguous_format, torch.channels_last):
        model = example.model.to(memory_format=layout)
        counts.append(
            len(exporter.export(model, images.to(memory_format=layout), dynamic_shapes=[{0: "n"}]).model.graph)
        )
    assert counts[0] == counts[1]


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(exporter.CaptureError):
        exporter.export(lambda x: x.missing, (torch.ones(2),))
    assert gc.get_threshold() == before
