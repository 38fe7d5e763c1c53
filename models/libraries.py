"""Tiny random models from libraries other than the text models of transformers, each with inputs at two sizes."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from exporter.torch_internals import pytree

Call = Callable[..., Any]
Shape = tuple[int | str, ...]
SIZES = {"b": (2, 3), "h": (32, 64), "w": (64, 32), "n": (9, 14), "e": (20, 31), "t": (400, 640)}  # example, other


@dataclasses.dataclass(frozen=True)
class Input:
    shape: Shape  # a name is a dynamic axis, and a key of SIZES
    below: int | None = None  # if it holds indices

    def make(self, trial: int) -> torch.Tensor:
        shape = [SIZES[size][trial] if isinstance(size, str) else size for size in self.shape]
        return torch.rand(shape) if self.below is None else torch.randint(self.below, shape)

    @property
    def axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, str)}


class Called(torch.nn.Module):
    def __init__(self, model: Any, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: torch.Tensor) -> Any:
        return self.call(self.model, *args)


@dataclasses.dataclass(frozen=True)
class Entry:
    build: Callable[[], Any]
    inputs: tuple[Input, ...]
    call: Call = lambda model, *args: model(*args)

    def module(self) -> torch.nn.Module:
        return Called(self.build(), self.call).eval()


def named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def new(path: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return lambda: named(path)(*args, **kwargs)


def transformer(model: str, config: str, **options: Any) -> Callable[[], Any]:
    return lambda: named(f"transformers.{model}")(named(f"transformers.{config}")(**options))


def adapted(config: str, **options: Any) -> Callable[[], Any]:
    base = transformer("BertModel", "BertConfig", vocab_size=20, **_ENCODER)
    return lambda: named("peft.get_peft_model")(base(), named(f"peft.{config}")(**options))


def x_transformer(layers: str, **options: Any) -> Callable[[], Any]:
    stack = new(f"x_transformers.{layers}", dim=16, depth=1, heads=2, **options)
    return lambda: named("x_transformers.TransformerWrapper")(num_tokens=20, max_seq_len=32, attn_layers=stack())


def policy(space: str, *bounds: Any) -> Callable[[], Any]:
    observations, actions = new("gymnasium.spaces.Box", -1, 1, (8,)), new(f"gymnasium.spaces.{space}", *bounds)
    return lambda: named("stable_baselines3.common.policies.ActorCriticPolicy")(observations(), actions(), lambda _: 0)


def detector() -> torch.nn.Module:
    """With the statistics that its norms start with, the signal dies out and every box has the same score."""
    model = named("torchvision.models.detection.ssdlite320_mobilenet_v3_large")(weights_backbone=None, num_classes=2)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        images = torch.nn.functional.interpolate(torch.rand(4, 3, 32, 64) * 2 - 1, (320, 320), mode="bilinear")
        model.head(list(model.backbone(images).values()))
    return model


def yolo(config: str) -> Callable[[], Any]:
    return lambda: named("ultralytics.YOLO")(config).model


def mask2former() -> torch.nn.Module:
    stages = {"depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [1, 2, 3, 4]}
    backbone = named("transformers.SwinConfig")(embed_dim=8, window_size=2, **stages)
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"), 32)
    depths = {"encoder_layers": 1, "decoder_layers": 3, "num_attention_heads": 2, "num_queries": 4}
    model = "Mask2FormerForUniversalSegmentation"
    return transformer(model, "Mask2FormerConfig", backbone_config=backbone, **widths, **depths)()


def _with_lengths(model: Any, frames: torch.Tensor) -> Any:
    return model(frames, torch.full(frames.shape[:1], frames.shape[1]))[0]


def _first(model: Any, *args: torch.Tensor) -> Any:
    return model(*args)[0]


def _from_tensors(model: Any, *args: torch.Tensor) -> Any:
    return [one for one in model(*args) if isinstance(one, torch.Tensor)]


_IMAGE, _IDS, _TOKENS = (Input(("b", 3, "h", "w")),), (Input(("b", "n"), 20),), (Input(("b", "n", 16)),)
_SQUARE, _VOLUME, _WAVE = (Input(("b", 3, 32, 32)),), (Input(("b", 1, 8, "h", 8)),), (Input(("b", "t")),)
_GRAPH, _STATE = (Input(("n", 4)), Input((2, "e"), 9)), (Input(("b", 8)),)
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_VISION = _ENCODER | {"image_size": 32, "patch_size": 8}
_SPEECH = _ENCODER | {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
_LATENT = {"block_out_channels": (8,), "norm_num_groups": 2}
_NO_ATTENTION = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
_segmenter = functools.partial(new, encoder_name="resnet18", encoder_weights=None)

_KORNIA: list[tuple[Any, ...]] = [
    ("filters.GaussianBlur2d", (3, 3), (1.0, 1.0)),
    ("filters.MedianBlur", (3, 3)),
    ("filters.Sobel",),
    ("filters.BilateralBlur", (3, 3), 0.1, (1.0, 1.0)),
    ("color.RgbToHsv",),
    ("color.RgbToLab",),
    ("geometry.Rotate", torch.tensor([30.0])),
    ("geometry.PyrDown",),
    ("geometry.SpatialSoftArgmax2d",),
    ("feature.CornerHarris", 0.04),
]

ENTRIES: dict[str, Entry] = {
    **{f"kornia_{path.rpartition('.')[2]}": Entry(new(f"kornia.{path}", *args), _IMAGE) for path, *args in _KORNIA},
    **{
        f"geometric_{name}": Entry(new(f"torch_geometric.nn.{name}", 4, 4, *args), _GRAPH)
        for name, *args in [("GCNConv",), ("GATConv",), ("SAGEConv",), ("TransformerConv",), ("ChebConv", 2)]
    },
    "einops_rearrange": Entry(new("einops.layers.torch.Rearrange", "b c (h p) w -> b (h w) (p c)", p=2), _IMAGE),
    "einops_reduce": Entry(new("einops.layers.torch.Reduce", "b c (h 2) w -> b c h", "max"), _IMAGE),
    "einops_mix": Entry(new("einops.layers.torch.EinMix", "b n c -> b n d", "c d", "d", c=16, d=4), _TOKENS),
    "x_transformers_rotary": Entry(x_transformer("Decoder", rotary_pos_emb=True), _IDS),
    "x_transformers_alibi": Entry(x_transformer("Decoder", alibi_pos_bias=True), _IDS),
    "x_transformers_relative": Entry(x_transformer("Encoder", rel_pos_bias=True, attn_num_mem_kv=2), _IDS),
    **{
        f"vq_{name}": Entry(new(f"vector_quantize_pytorch.{name}", dim=16, **options), _TOKENS, _from_tensors)
        for name, options in {
            "VectorQuantize": dict[str, Any](codebook_size=8),
            "ResidualVQ": {"codebook_size": 8, "num_quantizers": 2},
            "FSQ": {"levels": [4, 3]},
            "LFQ": {"codebook_size": 8},
        }.items()
    },
    "sb3_discrete": Entry(policy("Discrete", 3), _STATE, lambda model, x: model(x, deterministic=True)),
    "sb3_continuous": Entry(policy("Box", -1, 1, (2,)), _STATE, lambda model, x: model(x, deterministic=True)),
    "monai_unet": Entry(new("monai.networks.nets.UNet", 3, 1, 2, (4, 8), (2,), num_res_units=1), _VOLUME),
    "monai_segresnet": Entry(new("monai.networks.nets.SegResNet", blocks_down=(1, 1), blocks_up=(1,)), _VOLUME),
    "monai_attention": Entry(new("monai.networks.nets.AttentionUnet", 2, 3, 2, (4, 8), (2,)), _IMAGE),
    "monai_basic": Entry(new("monai.networks.nets.BasicUNet", 2, 3, 2, (4,) * 6), _IMAGE),
    "peft_lora": Entry(adapted("LoraConfig", init_lora_weights=False), _IDS, _first),
    "peft_dora": Entry(adapted("LoraConfig", use_dora=True), _IDS, _first),
    "peft_ia3": Entry(adapted("IA3Config"), _IDS, _first),
    "diffusers_vae": Entry(new("diffusers.AutoencoderKL", **_LATENT), _IMAGE, _first),
    "diffusers_vq": Entry(new("diffusers.VQModel", **_LATENT), _IMAGE, _first),
    "diffusers_unet": Entry(
        new("diffusers.UNet2DModel", layers_per_block=1, **_LATENT, **_NO_ATTENTION),
        (*_IMAGE, Input(("b",), 99)),
        _first,
    ),
    "diffusers_dit": Entry(
        new("diffusers.DiTTransformer2DModel", 2, 8, 3, num_layers=1, sample_size=32, patch_size=8),
        (*_SQUARE, Input(("b",), 99), Input(("b",), 9)),
        _first,
    ),
    "clip_vision": Entry(transformer("CLIPVisionModel", "CLIPVisionConfig", **_VISION), _SQUARE, _first),
    "siglip_vision": Entry(transformer("SiglipVisionModel", "SiglipVisionConfig", **_VISION), _SQUARE, _first),
    "dinov2": Entry(transformer("Dinov2Model", "Dinov2Config", **_VISION), _IMAGE, _first),
    "yolos": Entry(transformer("YolosModel", "YolosConfig", **_VISION | {"image_size": (32, 32)}), _IMAGE, _first),
    "sam_vision": Entry(
        transformer("SamVisionModel", "SamVisionConfig", **_VISION, mlp_dim=16, window_size=3), _SQUARE, _first
    ),
    "vits_text_encoder": Entry(
        transformer("VitsModel", "VitsConfig", vocab_size=20, upsample_initial_channel=32, ffn_dim=16, **_ENCODER),
        _IDS,
        lambda model, ids: model.text_encoder(ids, torch.ones(*ids.shape, 1))[0],
    ),
    "segformer": Entry(
        transformer("SegformerForSemanticSegmentation", "SegformerConfig", depths=[1] * 4), _IMAGE, _first
    ),
    "wavlm": Entry(transformer("WavLMModel", "WavLMConfig", **_SPEECH), _WAVE, _first),
    "patchtst": Entry(
        transformer("PatchTSTModel", "PatchTSTConfig", d_model=16, num_hidden_layers=1), (Input(("b", 32, 1)),), _first
    ),
    "patchtsmixer": Entry(
        transformer("PatchTSMixerModel", "PatchTSMixerConfig", num_layers=1), (Input(("b", 32, 1)),), _first
    ),
    "mask2former": Entry(mask2former, _IMAGE, lambda model, image: model(image).masks_queries_logits),
    **{
        f"ultralytics_{name}": Entry(yolo(f"{name}.yaml"), _IMAGE, lambda model, x: pytree.tree_leaves(model(x))[0])
        for name in ("yolov8n", "yolo11n-seg", "yolo11n-pose")
    },
    **{
        f"torchaudio_{name}": Entry(new(f"torchaudio.transforms.{name}", *args), _WAVE)
        for name, *args in [("MelSpectrogram",), ("MFCC",), ("Resample", 16_000, 11_025), ("Fade", 50, 50)]
    },
    "torchaudio_conformer": Entry(new("torchaudio.models.Conformer", 16, 2, 16, 1, 3), _TOKENS, _with_lengths),
    "torchaudio_tasnet": Entry(
        new("torchaudio.models.ConvTasNet", 2, 16, 8, 3, 8, 8, 2, 1), _WAVE, lambda model, wave: model(wave[:, None])
    ),
    "torchvision_lraspp": Entry(
        new("torchvision.models.segmentation.lraspp_mobilenet_v3_large", weights_backbone=None), _IMAGE
    ),
    "torchvision_shufflenet": Entry(new("torchvision.models.ShuffleNetV2", [1, 1, 1], [8] * 5), _IMAGE),
    "torchvision_swin": Entry(new("torchvision.models.SwinTransformer", [4, 4], 8, [2], [2], [4, 4]), _IMAGE),
    "torchvision_resize": Entry(new("torchvision.transforms.v2.Resize", 24), _IMAGE),
    "torchvision_center_crop": Entry(new("torchvision.transforms.v2.CenterCrop", 24), _IMAGE),
    "torchvision_blur": Entry(
        lambda: named("torchvision.transforms.functional.gaussian_blur"), _IMAGE, lambda blur, x: blur(x, [3, 3])
    ),
    "torchvision_ssdlite": Entry(
        detector,
        (Input((3, "h", "w")),),
        lambda model, image: model([image])[0]["scores"],
    ),
    "torchvision_raft": Entry(
        new("torchvision.models.optical_flow.raft_small"),
        (Input(("b", 3, 128, 128)),) * 2,
        lambda model, *frames: model(*frames, num_flow_updates=1),
    ),
    **{
        f"smp_{name}": Entry(_segmenter(f"segmentation_models_pytorch.{name}"), _IMAGE)
        for name in ("Unet", "FPN", "Linknet", "DeepLabV3Plus")
    },
}
