"""The graphs of a diffusion pipeline's models, with the names that optimum gives their inputs and outputs."""

from __future__ import annotations

import torch
from diffusers import ModelMixin
from transformers import PreTrainedModel

from exporter.errors import InvalidInputError
from exporter.hub.graphs.examples import ExampleInputs, filled
from exporter.hub.graphs.layouts import BATCH, SEQUENCE, Dim, Layout, parameters_of
from exporter.hub.graphs.steps import Tensors
from exporter.hub.parts import Choices, Part, Wrapper, in_precision
from exporter.hub.sources.checkpoints import first_line

_ADDED_CONDITIONS = ("text_embeds", "time_ids", "image_embeds")  # a UNet takes these in a dict
_TEXT_WIDTHS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
_TIME_IDS = 6  # the original size, the corner of the crop, and the target size


class Denoiser(Wrapper):
    def forward(self, **inputs: torch.Tensor) -> Tensors:
        accepted = parameters_of(self.model)
        added = {name: inputs.pop(name) for name in _ADDED_CONDITIONS if name in inputs and name not in accepted}
        result = self.model(**inputs, **({"added_cond_kwargs": added} if added else {}), return_dict=False)
        return {f"out_{accepted[0]}": result[0]}


class TextEncoder(Wrapper):
    def forward(self, **inputs: torch.Tensor) -> Tensors:
        """Pipelines read CLIP's last layer but one, too."""
        outputs = dict(self.model(**inputs, output_hidden_states="clip" in self.model.config.model_type))
        layers = outputs.pop("hidden_states", ())
        tensors = {name: output for name, output in outputs.items() if isinstance(output, torch.Tensor)}
        return tensors | {f"hidden_states.{index}": layer for index, layer in enumerate(layers)}


class VaeEncoder(Wrapper):
    def forward(self, sample: torch.Tensor) -> Tensors:
        (encoded,) = self.model.encode(sample, return_dict=False)
        if isinstance(encoded, torch.Tensor):
            return {"latent_sample": encoded}
        return {"latent_parameters": encoded.parameters}


class VaeDecoder(Wrapper):
    def forward(self, latent_sample: torch.Tensor) -> Tensors:
        return {"sample": self.model.decode(latent_sample, return_dict=False)[0]}


def denoiser_part(model: ModelMixin, role: str, choices: Choices) -> Part:
    layout = _denoiser_layout(model)
    example = filled(layout, model, choices.sizes)
    rows = len(next(iter(example.tensors.values())))
    times = torch.linspace(900, 300, rows)  # float32 at any precision, as half cannot tell late steps apart
    own = {"timestep": times if layout["timestep"] else times[0].clone(), "class_labels": torch.arange(rows) % 2}
    if "img_ids" in layout:  # Flux counts time from 0 to 1
        own["timestep"] = times / 1000
    tensors = {name: own.get(name, tensor) for name, tensor in example.tensors.items()}
    return _checked(Denoiser(model), ExampleInputs(tensors, example.axes), role, choices)


def text_encoder_part(model: PreTrainedModel, role: str, is_masked: bool, choices: Choices) -> Part:
    is_masked = is_masked or getattr(model.config, "use_attention_mask", False)
    names = ["input_ids", "attention_mask"] if is_masked else ["input_ids"]
    example = filled(dict.fromkeys(names, (BATCH, SEQUENCE)), model, choices.sizes)
    return _checked(TextEncoder(model), example, role, choices)


def vae_parts(model: ModelMixin, choices: Choices) -> tuple[Part, Part]:
    if model.dtype == torch.float16 and model.config.get("force_upcast"):  # it overflows in float16
        model.to(torch.float32)
    blocks = model.config.get("block_out_channels") or model.config.get("encoder_block_out_channels") or [1]
    scale, channels = 2 ** (len(blocks) - 1), Dim(model.config.get("in_channels") or 3)
    picture = BATCH, channels, Dim(6 * scale, "height", True), Dim(10 * scale, "width", True)
    encoder = _checked(VaeEncoder(model), filled({"sample": picture}, model, choices.sizes), "vae_encoder", choices)
    ((name, latent),) = encoder.model(**encoder.kwargs).items()
    latent = latent.chunk(2, 1)[0].contiguous() if name == "latent_parameters" else latent
    axes = {"latent_sample": {0: BATCH.name, latent.ndim - 2: "latent_height", latent.ndim - 1: "latent_width"}}
    return encoder, Part(VaeDecoder(model), (), {"latent_sample": latent}, {"dynamic_axes": axes}, "vae_decoder")


def _denoiser_layout(model: ModelMixin) -> Layout:
    config, accepted = model.config, parameters_of(model)
    step = 2 ** (len(config.get("block_out_channels") or [1]) - 1) * _number(config.get("patch_size"), 1)
    height, width = Dim(3 * step, "height", True), Dim(5 * step, "width", True)
    if "encoder_hidden_states" not in accepted and accepted[0] != "sample":  # DiT takes only its own square
        height, width = (Dim(config.get("sample_size") or 0, dim.name) for dim in (height, width))
    channels, is_unet = Dim(config.get("in_channels") or 0), accepted[0] == "sample"
    layout: Layout = {accepted[0]: (BATCH, channels, height, width), "timestep": () if is_unet else (BATCH,)}
    if text_width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None):
        layout["encoder_hidden_states"] = (BATCH, SEQUENCE, Dim(_number(text_width, 0)))
        if "encoder_attention_mask" in accepted and not is_unet:
            layout["encoder_attention_mask"] = (BATCH, SEQUENCE)
    for name, field in (("pooled_projections", "pooled_projection_dim"), ("timestep_cond", "time_cond_proj_dim")):
        if name in accepted and config.get(field):
            layout[name] = (BATCH, Dim(config[field]))
    if config.get("addition_embed_type") == "text_time":
        count = _TIME_IDS - (config["cross_attention_dim"] == 1280)  # the refiner has a score in place of a size
        pooled = config["projection_class_embeddings_input_dim"] - count * config["addition_time_embed_dim"]
        layout |= {"text_embeds": (BATCH, Dim(pooled)), "time_ids": (BATCH, Dim(count))}
    if "class_labels" in accepted and (
        config.get("num_class_embeds") or ("encoder_hidden_states" not in layout and not is_unet)
    ):
        layout["class_labels"] = (BATCH,)
    if "guidance" in accepted and config.get("guidance_embeds"):
        layout["guidance"] = (BATCH,)
    if "img_ids" in accepted:  # the latent comes cut into patches, each with its position
        patches, position = Dim(15, "packed_height_width", True), Dim(len(config["axes_dims_rope"]))
        layout |= {
            accepted[0]: (BATCH, patches, channels),
            "txt_ids": (SEQUENCE, position),
            "img_ids": (patches, position),
        }
    return layout


def _number(setting: object, default: int) -> int:
    first = setting[0] if isinstance(setting, list | tuple) else setting
    return first if isinstance(first, int) else default


def _checked(graph: Wrapper, example: ExampleInputs, role: str, choices: Choices) -> Part:
    """With the user's inputs if there are any, and tried once."""
    tensors, axes = example.tensors, example.axes
    if choices.inputs is not None:
        tensors = {
            name: tensor if name == "timestep" else in_precision(tensor, graph.model.dtype)
            for name, tensor in choices.inputs.items()
        }
        same_rank = {name for name in tensors.keys() & axes.keys() if tensors[name].ndim == example.tensors[name].ndim}
        axes = {name: axes[name] for name in same_rank}
    try:
        graph(**tensors)
    except Exception as error:  # a wrong guess can fail in any way
        raise InvalidInputError(
            f"{type(graph.model).__name__} fails on the inputs {', '.join(tensors)}: {first_line(error)}\n"
            "Name that model's own folder, and give an example with --inputs FILE."
        ) from error
    return Part(graph, (), tensors, {"dynamic_axes": axes}, role)
