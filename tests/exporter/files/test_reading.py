import io
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto, helper

import exporter
from exporter.files import limits
from exporter.files.reading import read_model
from exporter.files.saving import save_model
from tests.onnx_files import adder, model_from


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "m.onnx"


def assert_refused(path, message):
    with pytest.raises(exporter.ModelFileError, match=message) as caught:
        exporter.load(path, "cpu")
    assert str(path) in str(caught.value)
    assert len(str(caught.value)) < len(str(path)) + 300


def edit(path, change):
    proto = onnx.load(path, load_external_data=False)
    change(proto)
    path.write_bytes(proto.SerializeToString())


def set_external_entry(path, key, value):
    def change(proto):
        next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = str(value)

    edit(path, change)


@pytest.mark.parametrize("external_data", [False, True])
def test_reads_what_the_onnx_package_wrote(path, external_data):
    model = model_from(
        """g (float[2048] x, bool c) => (float[2048] y) <float[2] small = {1, 2}, string[1] word = {"a"}> {
            y = If(c) <then_branch = t () => (float[2048] a) { k = Constant<value = float {3}>()  a = Mul(x, k) },
                       else_branch = e () => (float[2048] b) { b = Identity(sum) }>
            sum = Add(x, weight)
        }""",
        weight=np.arange(2048, dtype=np.float32),
    )
    onnx.save(ir.to_proto(model), path, save_as_external_data=external_data, size_threshold=0, convert_attribute=True)
    read = read_model(path)
    assert [node.op_type for node in read.graph.all_nodes()] == ["If", "Constant", "Mul", "Identity", "Add"]
    assert list(read.graph.all_nodes())[1].attributes["value"].value.numpy() == 3
    assert read.graph.initializers["small"].const_value.numpy().tolist() == [1, 2]
    assert read.graph.initializers["weight"].const_value.numpy().tolist() == list(range(2048))


def test_missing_file_and_folder(path):
    assert_refused(path, "there is no such file")
    assert_refused(path.parent, "it is a folder")
    with pytest.raises(exporter.InvalidInputError, match="not BytesIO"):
        exporter.load(io.BytesIO())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"hello, world\n", "not an ONNX model"),
        (bytes(100), "not an ONNX model"),
        (b"<!DOCTYPE html>", "an HTML or XML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (helper.make_tensor("t", TensorProto.FLOAT, [1], [1]).SerializeToString(), "not an ONNX model"),
    ],
)
def test_other_formats(path, content, message):
    path.write_bytes(content)
    assert_refused(path, message)


def test_a_pytorch_checkpoint(path):
    torch.save({"weight": torch.ones(2)}, path)
    assert_refused(path, "a zip archive, such as a .pt")


def test_a_file_cut_anywhere(path):
    save_model(adder(1, size=300), path)
    whole = path.read_bytes()
    for length in [*range(3, 150), *range(150, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated")


def test_damaged_bytes_give_a_typed_error_or_a_model(path):
    save_model(adder(1, size=4), path)
    whole, chance, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            exporter.load(path, "cpu")(torch.ones(4))
        except exporter.OnnxOpsError:
            refusals += 1
    assert refusals > 200


def test_missing_or_truncated_external_data(path):
    save_model(adder(1), path, external_data=True)
    data = path.with_name("m.onnx.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(path, "'m.onnx.data' is truncated")
    data.unlink()
    assert_refused(path, "'m.onnx.data' is missing")


@pytest.mark.parametrize("route", ["../outside.data", "sub/../../outside.data", "absolute", "link.data"])
def test_external_data_outside_the_folder(path, tmp_path, route):
    save_model(adder(1), path, external_data=True)
    outside = path.with_name("m.onnx.data").rename(tmp_path / "outside.data")
    path.with_name("link.data").symlink_to(outside)
    set_external_entry(path, "location", outside if route == "absolute" else route)
    assert_refused(path, "points outside the model's folder")


def test_a_hub_cache_links_both_files_into_another_folder(path, tmp_path):
    save_model(adder(1), path, external_data=True)
    (snapshot := tmp_path / "snapshot").mkdir()
    for index, file in enumerate(list(path.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{index}")))
    assert exporter.load(snapshot / "m.onnx", "cpu")(torch.ones(2048))[0] == 2


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("offset", -4, "does not fit"),
        ("offset", 2**62, "lies past the end"),
        ("offset", "four", "not a valid ONNX model"),
        ("length", 2**50, "does not fit"),
    ],
)
def test_external_data_with_a_wrong_extent(path, key, value, message):
    save_model(adder(1), path, external_data=True)
    set_external_entry(path, key, value)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**30, 2**30], "over the limit of 68,719,476,736 elements"),
        ([1] * 64, "65 axes, over the limit of 64"),
        ([2**20], "which its data does not fit"),
        ([-1], "negative size"),
    ],
)
def test_a_weight_that_declares_an_absurd_shape(path, dims, message):
    save_model(adder(1), path)
    edit(path, lambda proto: proto.graph.initializer[0].MergeFrom(TensorProto(dims=dims)))
    assert_refused(path, message)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1000000, 1000000] x) => (float[] y) { y = Relu(x) }",
        "g () => (float[] y) <int64[2] s = {1000000, 1000000}> { y = ConstantOfShape(s) }",
        "g () => (float[] y) { s = Constant<value_ints = [1000000, 1000000]>()  y = ConstantOfShape(s) }",
        "g (float x) => (float[] y) { s = Constant<value = int64[2] {1000000, 1000000}>()  y = Expand(x, s) }",
    ],
)
def test_a_value_that_declares_an_absurd_shape(path, text):
    save_model(model_from(text), path)
    assert_refused(path, "over the limit of 68,719,476,736 elements")


def nested_ifs(depth):
    model = helper.make_model(helper.make_graph([], "g", [], []))
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    return model.SerializeToString()


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 200])
def test_absurd_nesting(path, depth):
    path.write_bytes(nested_ifs(depth))
    assert_refused(path, "nested deeper than the limit of 30")


def test_nesting_at_the_limit_is_read(path):
    path.write_bytes(nested_ifs(limits.MAX_NESTING))
    assert len(list(read_model(path).graph.all_nodes())) == limits.MAX_NESTING


@pytest.mark.parametrize(
    ("count", "body", "message"),
    [
        (60, "t = local.f{next}(x)  y = local.f{next}(t)", "more nodes than the limit of 5,000,000"),
        (150, "y = local.f{next}(x)", "deeper than the limit of 100"),
        (1, "y = local.f0(x)", "'f0' calls itself"),
    ],
)
def test_functions_that_expand_without_bound(path, count, body, message):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{header} f{index} (x) => (y) {{ {body.format(next=index + 1)} }}" for index in range(count)]
    save_model(model_from("\n".join(["g (float x) => (float y) { y = local.f0(x) }", *functions])), path)
    assert_refused(path, message)
