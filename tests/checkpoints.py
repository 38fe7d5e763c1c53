"""Tiny checkpoints of each kind that a source can be, with random weights."""

import string

import tokenizers
import torch
import transformers

from models import architectures

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}


def word_tokenizer(**special):
    """Its words are w3 to w127, but for the last few, which the special tokens replace."""
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, 128 - len(special))), *special.values()]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", extra_special_tokens=special
    )


def save_llava(folder):
    text = architectures.tiny_config(transformers.LlamaConfig, initializer_range=0.3)
    vision = transformers.CLIPVisionConfig(**VISION)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=127)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        word_tokenizer(image_token="<image>"),
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template="{% for turn in messages %}w4 {% for part in turn.content %}{{ part.text or '<image>' }} "
        "{% endfor %}{% endfor %}w5",
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def save_stable_diffusion(folder):
    import diffusers

    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: at for at, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    ends = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    pipeline = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            mid_block_type=None,
            cross_attention_dim=32,
            attention_head_dim=2,
            **blocks,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(architectures.tiny_config(transformers.CLIPTextConfig, **ends)),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=24),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.save_pretrained(folder)
    return pipeline
