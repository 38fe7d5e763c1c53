"""What the trace relies on is proved, or checked by the file."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from exporter.capture.capturing import capture
from exporter.interface.metadata import Interface
from exporter.program.statements import Op
from models import zoo
from tests.support import assert_exports, op_counts, ramp

WITHOUT_SOURCE = "lambda x: x.view(-1, 8).sum(1) if x.shape[0] % 8 == 0 else x[None]"


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
def test_a_required_condition_raises_in_plain_onnx_runtime(target):
    exported = exporter.export(eval(WITHOUT_SOURCE), (ramp(16),), dynamic_shapes=[{0: "length"}], target=target)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": ramp(24).numpy()})[0].tolist() == [36, 100, 164]
    with pytest.raises(Exception, match="requires length % 8 == 0"):
        session.run(None, {"x": ramp(12).numpy()})
    assert exported.report.placement.copies == 0


def test_a_check_holds_back_only_the_nodes_that_could_fail():
    program = eval(
        "lambda x, w, at: x.view(-1, 8) @ (w * 2).sin()[(at * 2).long()] if x.shape[0] % 8 == 0 else x[None]"
    )
    exported = exporter.export(program, (ramp(16), ramp(8), torch.zeros(8)), dynamic_shapes=[{0: "length"}, None, None])
    (sine,) = (node for node in exported.model.graph if node.op_type == "Sin")
    assert sine.inputs[0].producer().inputs[0].is_graph_input()
    with pytest.raises(exporter.InvalidInputError, match="requires length % 8 == 0"):
        exported(ramp(12), ramp(8), torch.full((8,), 99.0))


def test_without_guards_the_condition_stays_in_the_metadata():
    exported = exporter.export(eval(WITHOUT_SOURCE), (ramp(16),), dynamic_shapes=[{0: "length"}], guards=False)
    assert "Gather" not in op_counts(exported)
    assert [one.condition for one in Interface.of(exported.model).assumptions] == ["length % 8 == 0"]


def test_a_rank_that_depends_on_data_is_required():
    exported = assert_exports(lambda x: (x > 1).nonzero().squeeze(), ramp(4), more=[(ramp(4) * 2,), (-ramp(4),)])
    with pytest.raises(exporter.InvalidInputError, match="!= 1"):
        exported(ramp(4) - 2)


def test_a_condition_inside_a_branch_is_checked_only_there():
    def program(x):
        return x.squeeze(0).sum(0) if x.sum() > 0 else x.sum(0)

    exported = assert_exports(program, ramp(3, 2), dynamic=[{0: "n"}], more=[(-ramp(1, 2),)])
    with pytest.raises(exporter.InvalidInputError, match="requires n != 1"):
        exported(ramp(1, 2))


def test_an_error_of_an_op_that_the_model_catches_is_a_branch():
    def program(x):
        try:
            return x.view(-1, 4).sum(1)
        except RuntimeError:
            return x

    assert_exports(program, ramp(8), dynamic=[{0: "n"}], more=[(ramp(12),), (ramp(6),)])


def test_sizes_that_depend_on_data_may_be_broadcast():
    def program(x, y):
        both = x[x > 2] + y[y > 2]
        return both.sum() / both.shape[0]

    assert_exports(program, ramp(5), ramp(5), more=[(ramp(5) - 2, ramp(5)), (ramp(5), ramp(5) - 2)])


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_needs_neither_conditions_nor_branches(name):
    example = zoo.load(name, tiny=True)
    program = capture(example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes).program
    assert {type(statement) for statement in program.body.statements} == {Op}


def test_the_shortcut_for_a_causal_mask_gives_the_same_values():
    layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1, enable_nested_tensor=False)
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    exported = assert_exports(layer, torch.randn(1, 3, 4), causal, more=[(torch.randn(1, 3, 4), causal.T.contiguous())])
    assert "If" not in op_counts(exported)


def test_the_shortcuts_of_transformers_hold_for_one_token_and_an_empty_cache():
    from transformers import DynamicCache

    model = zoo.load("smollm2", tiny=True, num_hidden_layers=1).model

    def step(tokens, keys):
        cache = DynamicCache()
        cache.update(keys, keys * 2, 0)
        return model(tokens, use_cache=False).logits, model(tokens, past_key_values=cache).logits

    def inputs(new, past):
        return torch.randint(3, 99, (2, new)), torch.randn(2, 2, past, 8)

    more = [inputs(1, 0), inputs(1, 4), inputs(3, 0)]
    assert_exports(step, *inputs(3, 5), dynamic=[{1: "new"}, {2: "past"}], more=more)


def test_a_scale_factor_that_follows_from_a_size():
    def program(x, like):
        factors = [(size + 0.1) / 4 for size in like.shape]
        return [F.interpolate(x, scale_factor=factors, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]

    more = [(torch.randn(1, 2, 4, 4), torch.empty(size, 9)) for size in (3, 4, 8)]
    assert_exports(program, torch.randn(1, 2, 4, 4), torch.empty(5, 6), dynamic=[None, [0, 1]], more=more)
