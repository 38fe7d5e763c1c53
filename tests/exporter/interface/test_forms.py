from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
import torch

import exporter
from tests.support import assert_same, ramp


def guided(x, scale=None, shift=None):
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def test_an_input_may_be_left_out(tmp_path):
    examples = [(ramp(5), ramp(5), None), (ramp(4), ramp(4), ramp(1))]
    shapes = [{0: "n"}, {0: "n"}, None]
    exporter.export(guided, (ramp(3), None, None), tmp_path / "m.onnx", dynamic_shapes=shapes, more_inputs=examples)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    model = exporter.load(tmp_path / "m.onnx")
    for args in [(ramp(7),), (ramp(1), None), (ramp(6), -ramp(6)), (ramp(2), ramp(2), -ramp(1))]:
        assert_same(model(*args), guided(*args))
    session = ort.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": ramp(2).numpy()})[0].tolist() == [1, 2]
    with pytest.raises(exporter.InvalidInputError, match="the inputs of one of the examples"):
        model(x=ramp(2), shift=ramp(1))


def test_forms_with_unlike_results_are_refused():
    with pytest.raises(exporter.CaptureError, match="one file cannot serve them all"):
        exporter.export(lambda x, y: x if y is None else (x, y), (ramp(2), None), more_inputs=[(ramp(2), ramp(2))])


def test_a_result_for_each_row_is_a_sequence():
    def rows(x):
        return [{"kept": row[row > 2], "total": row.sum()} for row in x]

    exported = exporter.export(rows, (ramp(3, 2),), dynamic_shapes=[{0: "n"}])
    onnx.checker.check_model(exported.model_proto, full_check=True)
    assert [value.name for value in exported.model.graph.outputs] == ["kept", "total"]
    for count in (0, 1, 5):
        assert_same(exported(ramp(count, 2)), rows(ramp(count, 2)))


def test_a_list_of_images_of_any_sizes():
    def function(images):
        return [image.flip(1) * 2 for image in images], torch.stack([image.mean() for image in images])

    exported = exporter.export(function, ([ramp(2, 3), ramp(2, 4)],), more_inputs=[([ramp(2, 5)],)])
    onnx.checker.check_model(exported.model_proto, full_check=True)
    images = [ramp(2, width) for width in (1, 7, 2, 2)]
    assert_same(exported(images), function(images))
    with pytest.raises(exporter.InvalidInputError, match="wrong shape"):
        exported([ramp(3, 3)])


def test_a_guard_holds_where_the_only_output_is_a_sequence():
    def function(x):
        if x.sum() <= 0:
            raise ValueError
        return [row + 1 for row in x]

    exported = exporter.export(function, (ramp(3, 2),), dynamic_shapes=[{0: "n"}])
    assert_same(exported(ramp(4, 2)), function(ramp(4, 2)))
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(-ramp(3, 2))


def test_validation_compares_each_item(tmp_path):
    exporter.export(lambda x: [row + 1 for row in x], (ramp(3, 2),), tmp_path / "m.onnx", dynamic_shapes=[{0: "n"}])
    with pytest.raises(exporter.ValidationError, match=r"output\[2\]"):
        exporter.validate(lambda x: [row + (row < 5) for row in x], tmp_path / "m.onnx", (ramp(3, 2),))


@pytest.mark.parametrize("change", [lambda items: items[0].add_(1), lambda items: items.append(items[0] + 1)])
def test_a_change_to_a_sequence_is_refused(change):
    def function(items):
        change(items)
        return items[-1] * 2

    with pytest.raises(exporter.OnnxOpsError, match="list of varying length"):
        exporter.export(function, ([ramp(2), ramp(2)],), more_inputs=[([ramp(2)],)])


def test_a_model_stored_in_format_2_still_runs():
    """It adds the sum of its list to `state["total"]`, which may be None, and doubles each item."""
    model, state = exporter.load(Path(__file__).parents[2] / "stored" / "format_2.onnx"), {"total": None}
    assert_same(model([ramp(2), ramp(3), ramp(1)], state), [ramp(2) * 2, ramp(3) * 2, ramp(1) * 2])
    model([ramp(4)], state)
    assert state["total"].item() == 20


def test_chunks_stay_outputs_and_splits_are_a_sequence():
    def function(x):
        return x.chunk(2), [part * 2 for part in x.chunk(2)], x.split(2)

    exported = exporter.export(function, (ramp(4),), dynamic_shapes=[{0: "n"}])
    names = ["output_0_0", "output_0_1", "output_1_0", "output_1_1", "output_2"]
    assert [value.name for value in exported.model.graph.outputs] == names
    assert_same(exported(ramp(7)), function(ramp(7)))


def test_a_lossy_export_with_a_sequence_is_refused():
    with pytest.raises(exporter.InvalidInputError, match="list of varying length"):
        exporter.export(lambda x: [row + 1 for row in x], (ramp(3, 2),), dynamic_shapes=[{0: "n"}], quantize="int8")
