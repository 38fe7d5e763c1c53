"""Tiny models of many architectures, with random weights. Each is built as `onnx-ops export` would load it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers

from exporter.hub.sources.tasks import TASKS
from models.zoo import randomize_constants

# A field is set wherever a configuration has it.
_SMALL: dict[str, Any] = {
    name: value
    for value, names in [
        (0, "pad_token_id decoder_start_token_id"),
        (1, "bos_token_id n_group topk_group first_k_dense_replace n_shared_experts"),
        (2, "eos_token_id num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers"),
        (2, "decoder_layers num_key_value_heads num_experts_per_tok"),
        (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
        (4, "num_experts num_local_experts n_routed_experts rotary_dim"),
        (6, "sliding_window attention_chunk_size"),
        (8, "head_dim d_kv patch_size v_head_dim qk_nope_head_dim qk_rope_head_dim"),
        (16, "kv_lora_rank q_lora_rank moe_intermediate_size shared_expert_intermediate_size projection_dim"),
        (32, "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim pooler_hidden_size image_size"),
        (48, "intermediate_size d_ff hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim"),
        (128, "vocab_size max_position_embeddings n_positions"),
    ]
    for name in names.split()
}
_WAVE = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}
_RESNET = {"model_type": "resnet", "embedding_size": 8, **_STAGES, "out_features": ["stage4"]}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_LATENT = {"num_key_value_heads": 4}

# For each task, the model types, and what a tiny one needs besides.
TRANSFORMERS: dict[str, dict[str, dict[str, Any]]] = {
    "text-generation": {
        **{name: {} for name in ("gpt2", "llama", "qwen2", "qwen3", "phi", "phi3", "gemma", "opt", "bloom", "falcon")},
        **{name: {} for name in ("gptj", "gpt_neox", "gpt_bigcode", "olmo2", "granite", "stablelm", "cohere", "mpt")},
        **{name: {} for name in ("smollm3", "glm4", "xglm", "codegen")},
        "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
        # Sliding windows
        **{name: {} for name in ("mistral", "starcoder2")},
        **dict.fromkeys(("gemma2", "gemma3_text", "cohere2"), _MIXED),
        # Mixtures of experts
        **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss", "glm4_moe")},
        "deepseek_v3": _LATENT,
        # Recurrent layers
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        # Python loops over the tokens, or over blocks of them
        "mamba": {"state_size": 4},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
        "rwkv": {"attention_hidden_size": 32, "context_length": 128},
        "recurrent_gemma": {"lru_width": 32, "attention_window_size": 6, "block_types": ["recurrent", "attention"]},
        "minimax": {"layer_types": ["linear_attention", "full_attention"], "block_size": 4},
        "qwen3_next": _DELTA,
    },
    "text2text-generation": {name: {} for name in ("t5", "mt5", "bart", "mbart", "pegasus", "m2m_100", "blenderbot")}
    | {"marian": {"decoder_vocab_size": 128}}
    | {"led": {"attention_window": 4, "max_encoder_position_embeddings": 128, "max_decoder_position_embeddings": 128}}
    | {"fsmt": {"src_vocab_size": 128, "tgt_vocab_size": 128, "langs": ["en", "de"]}},
    "fill-mask": {name: {} for name in ("bert", "roberta", "albert", "distilbert", "mpnet", "roformer", "deberta")}
    | {"modernbert": {"local_attention": 8, **_MIXED}, "longformer": {"attention_window": 4}},
    "text-classification": {
        "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
        "xlm-roberta": {},
        "convbert": {},
        "plbart": {},
        "funnel": {"block_sizes": [1, 1], "d_head": 8, "d_inner": 48},
        "canine": {"num_hash_buckets": 128, "local_transformer_stride": 8},
    },
    "token-classification": {"electra": {}, "layoutlm": {}},
    "question-answering": {"mobilebert": {"intra_bottleneck_size": 16, "num_feedforward_networks": 2}},
    "multiple-choice": {"ernie": {}},
    "image-classification": {
        **{name: {} for name in ("vit", "deit", "dinov2")},
        "beit": {"use_relative_position_bias": True},
        "resnet": _STAGES,
        "convnext": _STAGES | {"patch_size": 4},
        "convnextv2": _STAGES | {"patch_size": 4},
        "regnet": _STAGES | {"groups_width": 8},
        "swin": _SWIN,
        "swinv2": _SWIN,
        "mobilenet_v2": {"depth_multiplier": 0.25},
    },
    "object-detection": {
        "detr": {"backbone_config": _RESNET, "num_queries": 5},
        "yolos": {"image_size": [32, 48], "num_detection_tokens": 5},
    },
    "semantic-segmentation": {"segformer": _STAGES | {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 16}},
    "zero-shot-image-classification": {"clip": {}, "siglip": {}},
    "video-classification": {"videomae": {"num_frames": 4}},
    "automatic-speech-recognition": {
        "whisper": {"max_source_positions": 20, "num_mel_bins": 8, "begin_suppress_tokens": None},
        "speech_to_text": {"conv_channels": 16, "input_feat_per_channel": 8},
    },
    "feature-extraction": {
        "encodec": {"num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 16, "num_lstm_layers": 1},
    },
    "ctc": dict.fromkeys(("wav2vec2", "hubert", "wavlm"), _WAVE),
    "audio-classification": {"audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 24}},
}

TIMM: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("test_resnet", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet")},
    **{name: {} for name in ("test_vit3", "test_mambaout", "mobilenetv3_small_050", "regnetx_002", "ghostnet_050")},
    "mobilevit_xxs": {},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": (2, 2, 1, 1)},
    "eva02_tiny_patch14_224": {"depth": 2},
    "mixer_s32_224": {},
    "poolformer_s12": {},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
}

NAMES = [*(name for types in TRANSFORMERS.values() for name in types), *(f"timm/{name}" for name in TIMM)]


def build(name: str) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _of_timm(name.removeprefix("timm/")) if name.startswith("timm/") else _of_transformers(name)
        randomize_constants(model)
    return model.eval()


def tiny_config(config_class: Any, **own: Any) -> Any:
    defaults = config_class()
    fields = {field.name for field in dataclasses.fields(config_class)}
    small = {name: value for name, value in _SMALL.items() if name in fields}
    small = {name: value for name, value in small.items() if not isinstance(vars(defaults).get(name), list | tuple)}
    nested = {name: getattr(defaults, name, None) for name in config_class.sub_configs if name not in own}
    return config_class(**small | {name: tiny_config(type(one)) for name, one in nested.items() if one} | own)


def _of_transformers(model_type: str) -> Any:
    task = next(task for task, types in TRANSFORMERS.items() if model_type in types)
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], architectures=[], **TRANSFORMERS[task][model_type])
    return getattr(transformers, TASKS[task]).from_config(config)


def _of_timm(name: str) -> Any:
    import timm

    described = {"pretrained_cfg": timm.models.get_pretrained_cfg(name).to_dict(), "model_args": TIMM[name]}
    config = transformers.TimmWrapperConfig(architecture=name, num_labels=10, **described)
    return transformers.TimmWrapperForImageClassification(config)
