"""Padding and unread tokens are skipped where they can be, and the results stay eager's."""

import math

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import exporter
from exporter.graph.matching import dims_of
from exporter.graph.origin import Origin
from exporter.passes.skipping import padding
from exporter.passes.skipping.axes import weight_of
from exporter.runtime.session import Session
from tests.random_token_graphs import ATTENTIONS, WIDTH, Encoder, Layer, SpelledOutNorm, TorchLayer
from tests.support import assert_exports, assert_same, op_counts

AXES = {0: "batch", 1: "length"}
SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


@pytest.fixture(autouse=True)
def _small_models_too(monkeypatch):
    monkeypatch.setattr(padding, "FEWEST_WEIGHTS", 1)


def mask_of(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])


RIGHT = mask_of("111000000000", "111111100000", "100000000000")
LEFT = mask_of("000000000111", "000001111111")
HOLES = mask_of("001010010000", "110100000000")
BLANK_ROW = mask_of("000000000000", "110000000000")
MASKS = [RIGHT, LEFT, HOLES, BLANK_ROW, mask_of("0"), mask_of("11111"), RIGHT * 2, -RIGHT]


def vectors(mask):
    return torch.randn(*mask.shape, WIDTH), mask


def ids(mask):
    return torch.randint(3, 99, mask.shape), mask


def export(model, inputs=vectors, masks=MASKS, **options):
    example, *more = map(inputs, masks)
    return assert_exports(model, *example, dynamic=[AXES, AXES], more=more, **{"target": "cpu", **options})


def tokens_computed(exported, *inputs):
    """The rows of the file's first product with a weight."""
    model = exported.model.clone()
    product = next(node for node in model.graph if weight_of(node)).outputs[0]
    model.graph.outputs.append(product)
    feeds = {str(value.name): tensor for value, tensor in zip(model.graph.inputs, inputs, strict=True)}
    return Session(model, "cpu").run(feeds)[product.name].shape[:-1].numel()


def products_of_one_token(exported):
    products = [node.outputs[0] for node in exported.model.graph if weight_of(node)]
    return sum(len(dims := dims_of(product)) == 3 and dims[1] == 1 for product in products)


def two_layers(attention="sdpa", **options):
    return Encoder([Layer(attention), Layer(attention, is_joined=True)], **options)


def test_each_row_is_computed_from_its_first_token_to_its_last():
    exported = export(two_layers())
    counts = [tokens_computed(exported, *vectors(mask)) for mask in (RIGHT, LEFT, HOLES, BLANK_ROW)]
    assert counts == [3 + 7 + 1, 3 + 7, 6 + 4, 12 + 2]


def test_a_class_token_is_computed_even_where_it_is_padding():
    exported = export(two_layers(head="first"))
    assert [tokens_computed(exported, *vectors(mask)) for mask in (RIGHT, HOLES, LEFT)] == [11, 8 + 4, LEFT.numel()]


@pytest.mark.parametrize("attention", [name for name in ATTENTIONS if name not in ("small bias", "bias from values")])
def test_every_way_to_write_an_attention(attention):
    model = Encoder([Layer(attention, is_pre_norm=True, norm=SpelledOutNorm()), Layer(attention)], head="first and sum")
    assert tokens_computed(export(model), *vectors(RIGHT)) == RIGHT.sum()


@pytest.mark.parametrize(("batch_first", "head"), [(True, "first"), (False, "largest")])
def test_torchs_own_encoder_layer(batch_first, head, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    model = Encoder([TorchLayer(batch_first), TorchLayer(batch_first)], head=head)
    assert tokens_computed(export(model), *vectors(RIGHT)) == RIGHT.sum()


def test_a_decoder_that_picks_each_rows_last_token():
    assert tokens_computed(export(two_layers(sights=["causal"], head="last real")), *vectors(RIGHT)) == RIGHT.sum()


@pytest.mark.parametrize("sights", [["pairs"], ["causal"], ["window", "keys"], ["segments"], ["keys or self"]])
def test_masks_that_differ_by_query(sights):
    assert tokens_computed(export(two_layers(sights=sights)), *vectors(RIGHT)) == RIGHT.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"attention": "small bias"},
        {"sights": ["next key"]},
        {"between": "neighbours"},
        {"between": "root"},
        {"head": "mean of all"},
        {"head": "sum of padding"},
    ],
    ids=str,
)
def test_padding_that_reaches_an_output_is_computed(options):
    assert tokens_computed(export(two_layers(**options)), *vectors(RIGHT)) == RIGHT.numel()


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_what_is_not_finite_spreads_from_a_padded_place(value):
    model = two_layers().eval()
    x, mask = vectors(RIGHT)
    x[0, -1] = value
    assert model(x, mask)[0].isnan().all()
    assert_same(export(model)(x, mask), model(x, mask).detach())


def test_nan_in_the_embedding_of_the_padding_token_spreads():
    table, encoder = nn.Embedding(99, WIDTH), two_layers().eval()
    table.weight.data[0] = math.nan
    exported = export(lambda tokens, mask: encoder(table(tokens), mask), ids)
    assert exported(*(RIGHT * 5, RIGHT)).isnan().all()
    assert tokens_computed(exported, *ids(RIGHT)) == RIGHT.sum()


def test_a_padded_query_that_sees_no_key_spreads_its_nan():
    model = two_layers("infinite fill", sights=["causal"], head="last").eval()
    assert model(*vectors(LEFT)).isnan().all()
    assert op_counts(export(model))["Loop"]


def test_scores_that_can_outweigh_the_mask():
    model = two_layers("bias from values")
    for projection in model.layers[0].projections[:2]:
        projection.weight.data *= 300
    assert tokens_computed(export(model, masks=[RIGHT], tolerance=1e-2), *vectors(RIGHT)) == RIGHT.numel()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_inputs(shape):
    model, inputs = two_layers("infinite fill").eval(), vectors(torch.zeros(shape, dtype=torch.long))
    assert_same(export(model)(*inputs), model(*inputs).detach())


@pytest.mark.parametrize("rows", [1, 3])
def test_fixed_sizes(rows):
    exported = assert_exports(two_layers(head="first"), *vectors(RIGHT[:rows]), target="cpu")
    assert tokens_computed(exported, *vectors(RIGHT[:rows])) == RIGHT[:rows].sum()


def test_two_texts_of_different_lengths():
    encoder = two_layers().eval()
    exported = assert_exports(
        lambda x, mask, y, other: encoder(x, mask) @ encoder(y, other).T,
        *vectors(RIGHT),
        *vectors(LEFT[:, 2:]),
        dynamic=[AXES, AXES, *[{0: "documents", 1: "words"}] * 2],
        target="cpu",
    )
    assert op_counts(exported)["Loop"] == 4


class Pooled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return states[:, 0], (states * attention_mask[..., None]).sum(1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mpnet", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
        ("modernbert", {"pad_token_id": 0, "local_attention": 4}),
    ],
)
def test_encoders_of_transformers(kind, options):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL, **options))
    assert tokens_computed(export(Pooled(model), ids), *ids(RIGHT)) == RIGHT.sum()


def test_every_node_keeps_an_origin_and_validation_passes():
    exported = export(two_layers(head="first"), masks=[RIGHT], verify=True)
    assert op_counts(exported)["Loop"] == 2
    assert all(Origin.of(node).source for node in exported.model.graph.all_nodes() if node.op_type != "Shape")


@pytest.mark.parametrize(("opset", "loops"), [(12, 0), (13, 2)])
def test_older_opsets(opset, loops):
    assert op_counts(export(two_layers("fill", head="first"), opset_version=opset))["Loop"] == loops


def test_a_guard_still_stops_the_run():
    encoder = two_layers().eval()

    without_source = eval("lambda x, mask: encoder(x, mask) if mask.min() >= 0 else x", {"encoder": encoder})
    exported = export(without_source, masks=[RIGHT, LEFT])
    assert op_counts(exported)["Loop"] == 2
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(*vectors(-RIGHT))


@pytest.mark.parametrize("quantize", ["int8", pytest.param("int4", marks=pytest.mark.sweep)])
def test_weights_are_quantized_as_without_skipping(quantize, monkeypatch):
    model, samples = Pooled(transformers.BertModel(transformers.BertConfig(**SMALL))).eval(), [ids(RIGHT), ids(LEFT)]

    def quantized():
        options = {"target": "cpu", "quantize": quantize, "calibration": samples, "verify": False}
        exported = exporter.export(model, samples[0], dynamic_shapes=[AXES, AXES], **options)
        tensors = exported.model.graph.initializers.values()
        return op_counts(exported)["Loop"], sum(
            v.const_value.nbytes for v in tensors if v.dtype.bitwidth <= 8 and v.dtype != ir.DataType.BOOL
        )

    loops, stored = quantized()
    monkeypatch.setattr(padding, "FEWEST_WEIGHTS", math.inf)
    assert (loops, quantized()) == (2, (0, stored))
    assert stored


@pytest.mark.parametrize("options", [{"target": "portable"}, {"target": "cuda"}, {"precision": "float16"}], ids=str)
def test_only_float32_on_the_cpu_skips_padding(options):
    assert not op_counts(export(two_layers(), masks=[RIGHT], tolerance=0.05, **options))["Loop"]


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
def test_the_last_layer_of_a_vit_works_on_the_class_token(target):
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=4)
    model, images = transformers.ViTForImageClassification(config).eval(), torch.randn(3, 3, 16, 16)
    exported = assert_exports(lambda x: model(x).logits, images[:2], dynamic=[[0]], more=[(images,)], target=target)
    assert products_of_one_token(exported) == 4


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_the_last_layer_of_a_decoder_works_on_the_last_token(target):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2)).eval()
    exported = export(lambda tokens, mask: model(tokens, mask).logits[:, -1], ids, target=target)
    assert products_of_one_token(exported) == 6


def test_an_attention_with_a_cache_stays_one_op():
    query, out = nn.Linear(8, 8), nn.Linear(8, 8)

    def step(x, past):
        keys = torch.cat([past, x[:, None]], 2)
        is_seen = torch.arange(keys.shape[2]) <= torch.arange(past.shape[2], keys.shape[2])[:, None]
        return out(F.scaled_dot_product_attention(query(x)[:, None], keys, keys, is_seen).squeeze(1))[:, -1]

    axes = [AXES, {0: "batch", 2: "past"}]
    exported = assert_exports(step, torch.randn(2, 3, 8), torch.randn(2, 1, 4, 8), dynamic=axes, target="cpu")
    assert (op_counts(exported)["GroupQueryAttention"], products_of_one_token(exported)) == (1, 1)


def test_the_last_few_tokens_of_a_shorter_text():
    exported = export(two_layers(head="last two"), target="portable")
    assert "min(length, 2)" in [str(dims_of(node.outputs[0])[1]) for node in exported.model.graph if weight_of(node)]


def test_an_index_out_of_range_still_raises():
    table, layer = nn.Embedding(9, 4), nn.Linear(4, 4)
    exported = assert_exports(lambda x: F.relu(layer(table(x)))[:, 2], torch.ones(2, 3).long(), dynamic=[[1]])
    assert products_of_one_token(exported) == 1
    for bad in (torch.ones(2, 2).long(), torch.tensor([[9, 1, 1]] * 2)):
        with pytest.raises(exporter.OnnxOpsError):
            exported(bad)
