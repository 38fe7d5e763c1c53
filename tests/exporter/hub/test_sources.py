"""Sentence embeddings, adapters, two towers, vision-language models and diffusers."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
import transformers

import exporter
from exporter.hub.parts import Choices
from exporter.hub.sources.resolving import resolve
from models import architectures
from tests import checkpoints


def test_a_sentence_embedding_has_the_checkpoints_own_modules(workspace, command, saved):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(saved("bert")), max_seq_length=9)
    later = modules.Pooling(32, ("cls", "mean")), modules.Dense(64, 5), modules.Normalize()
    model = SentenceTransformer(modules=[first, *later], device="cpu")
    model.save("source")
    listed = json.loads((workspace / "source/modules.json").read_text())
    listed[1]["type"] = "sentence_transformers.models.Pooling"  # as most checkpoints name it
    (workspace / "source/modules.json").write_text(json.dumps(listed))
    command("export", "source", "-o", "out")
    texts = ["w5 w6 w7", "w9", "w8 " * 30]
    inputs = transformers.AutoTokenizer.from_pretrained("out")(
        texts, padding=True, truncation=True, return_tensors="pt"
    )
    outputs = exporter.load("out/model.onnx")(**inputs)
    assert list(outputs) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    torch.testing.assert_close(outputs["sentence_embedding"], model.encode(texts, convert_to_tensor=True))
    assert (workspace / "out/2_Dense/model.safetensors").is_file() and (workspace / "out/modules.json").is_file()


def test_an_embedder_with_its_own_layer_length_and_prompts(workspace, command, saved):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(
        str(saved("bert")),
        modality_config={"text": {"method": "forward", "method_output_name": ["hidden_states", -2]}},
        module_output_name="token_embeddings",
        processing_kwargs={"text": {"max_length": 7}},
    )
    prompts = {"prompts": {"query": "w9 w10 ", "document": "w11 "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=[first, modules.Pooling(32, include_prompt=False)], device="cpu", **prompts)
    model.save("source", create_model_card=False)
    assert "puts the prompt 'w9 w10 '" in command("export", "source", "-o", "out").err
    texts, tokenizer = ["w5 w6", "w8 w7 " * 9], transformers.AutoTokenizer.from_pretrained("out")
    for name, length in [("query", {}), ("document", {"prompt_length": torch.tensor([1])})]:
        inputs = tokenizer([model.prompts[name] + text for text in texts], padding=True, truncation=True)
        got = exporter.load("out/model.onnx").run({**inputs.convert_to_tensors("pt"), **length})["sentence_embedding"]
        torch.testing.assert_close(got, model.encode(texts, prompt_name=name, convert_to_tensor=True))


@pytest.mark.parametrize("saved_by", ["peft", "sentence-transformers"])
def test_an_embedder_with_an_adapter(workspace, saved, saved_by):
    import peft
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(saved("bert")), device="cpu").save("base", create_model_card=False)
    model = SentenceTransformer("base", device="cpu")
    lora = peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False, lora_alpha=64)
    if saved_by == "peft":
        peft.get_peft_model(model[0].model, lora).save_pretrained("adapter")
    else:
        model.add_adapter(lora)
        model.save("adapter", create_model_card=False)
    got = resolve("adapter").parts[0].model(input_ids=torch.tensor([[5, 6, 7]]))["sentence_embedding"]
    torch.testing.assert_close(got, model.encode(["w5 w6 w7"], convert_to_tensor=True))


def test_an_embedding_that_is_not_encodes_is_left_out(workspace, saved):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(saved("bert")), processing_kwargs={"text": {"padding": "max_length"}})
    model = SentenceTransformer(modules=[first, modules.Pooling(32)], device="cpu")
    model.save("source", create_model_card=False)
    assert "sentence_embedding" in resolve("source").parts[0].model(**resolve("source").parts[0].kwargs)
    settings = workspace / "source/sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"config_kwargs": {"num_hidden_layers": 1}}))
    with pytest.warns(UserWarning, match="no output sentence_embedding: .* not be what `encode` returns"):
        resolve("source")


@pytest.mark.parametrize(
    ("name", "loader", "task", "head"),
    [
        ("llama", transformers.AutoModelForCausalLM, "CAUSAL_LM", {}),
        ("bert", transformers.AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 5}),
    ],
)
def test_an_adapter_is_merged_into_its_base(workspace, command, saved, name, loader, task, head):
    import peft

    base = loader.from_pretrained(saved(name), **head)
    if task == "SEQ_CLS":  # the base has no pooler, and an adapter does not save one
        base.save_pretrained("base")
        base = loader.from_pretrained("base")
    tokens = torch.tensor([[5, 6, 7]])
    before = base(tokens).logits
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False, lora_alpha=64)).eval()
    model.save_pretrained("adapter")
    assert "merged into" in command("export", "adapter", "-o", "out", "--no-cache").err
    runner = exporter.load("out/model.onnx")
    known = {
        "input_ids": tokens,
        "attention_mask": tokens * 0 + 1,
        "token_type_ids": tokens * 0,
        "position_ids": tokens - 5,
    }
    logits = runner.run({port.name: known[port.name] for port in runner.interface.inputs})["logits"]
    torch.testing.assert_close(logits, model(input_ids=tokens).logits)
    assert not torch.allclose(logits, before, atol=1e-4)


@pytest.mark.parametrize(
    ("is_tied", "lora"),
    [
        (True, {"target_modules": ["q_proj", "lm_head"]}),
        (True, {"target_modules": ["embed_tokens"]}),
        (True, {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        (True, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 99]}),
        (False, {"target_modules": ["v_proj"], "layer_replication": [(0, 2), (1, 2)]}),
        (False, {"target_modules": ["v_proj"], "use_dora": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_adapter_computes_what_peft_does(workspace, is_tied, lora):
    import peft

    config = architectures.tiny_config(transformers.LlamaConfig, tie_word_embeddings=is_tied, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[5, 6, 99]])
    trained = peft.get_peft_model(load("base"), peft.LoraConfig(task_type="CAUSAL_LM", r=4, **lora))
    for weight in (weight for weight in trained.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained("adapter")
    expected = peft.PeftModel.from_pretrained(load("base"), "adapter")(input_ids=tokens, use_cache=False).logits
    source = resolve("adapter")
    got = source.parts[0].model.model(tokens).logits  # the part is a step with a cache
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    source.sidecars[0].save_pretrained("saved")


@pytest.mark.parametrize("through", ["adapter", "own code"])
def test_modules_that_transformers_keeps_in_float32(workspace, saved, through):
    import peft

    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    peft.get_peft_model(load(saved("t5")), peft.LoraConfig(task_type="SEQ_2_SEQ_LM")).save_pretrained("adapter")
    code = f"transformers.AutoModelForSeq2SeqLM.from_pretrained({str(saved('t5'))!r})"
    (workspace / "own.py").write_text(f"import transformers\ndef build(): return {code}, ()", encoding="utf-8")
    (part,) = resolve(
        "adapter" if through == "adapter" else "own.py:build", Choices(dtype=torch.half, cache=False)
    ).parts
    expected = {name: weight.dtype for name, weight in load(saved("t5"), dtype=torch.half).named_parameters()}
    assert {name: weight.dtype for name, weight in part.model.named_parameters()} == expected
    assert set(expected.values()) == {torch.half, torch.float}


def test_an_adapter_that_cannot_be_merged(workspace, command, saved):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(saved("llama"))
    peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained("a")
    assert "cannot be merged" in command("export", "a", "-o", "out", status=1).err
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("b")
    config = workspace / "b/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["k_proj"]}))
    assert "weights do not match" in command("export", "b", "-o", "out", status=1).err


def test_clip_as_two_graphs(workspace, command, saved):
    command("export", saved("clip"), "-o", "out", "--task", "text-image-embedding")
    model = transformers.AutoModel.from_pretrained(saved("clip"))
    tokens, pixels = torch.randint(3, 100, (3, 6)), torch.randn(1, 3, 32, 32)
    texts = exporter.load("out/text_model.onnx")(tokens, torch.ones_like(tokens))["text_embeds"]
    images = exporter.load("out/vision_model.onnx")(pixels)["image_embeds"]
    expected = model(tokens, pixels)
    torch.testing.assert_close(torch.nn.functional.normalize(texts), expected.text_embeds)
    torch.testing.assert_close(torch.nn.functional.normalize(images), expected.image_embeds)
    assert "several graphs" in command("run", "out", status=1).err


def test_a_vision_language_model_gives_eagers_tokens(workspace, command):
    model, processor = checkpoints.save_llava("source")
    command("export", "source", "-o", "out")
    pictures = [PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 50, 3), "B")) for seed in (0, 1)]
    for index, picture in enumerate(pictures):
        picture.save(f"{index}.png")

    def eager(text, images=None, **search):
        inputs = processor(text=[text], images=images, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=10, **search)[0, inputs.input_ids.shape[1] :].tolist()

    def ours(*prompts, **options):
        return [one.tokens for one in exporter.generate("out", prompts, max_new_tokens=10, **options)]

    alone = [eager("w4 <image> w10 w11 w5", pictures[:1]), eager("w4 <image> w10 w11 w5", pictures[1:])]
    assert ours("w10 w11", "w10 w11", image=["0.png", "1.png"]) == alone and alone[0] != alone[1]
    assert ours("w10 w11", "w9", image="0.png", num_beams=2)[1] == eager("w4 <image> w9 w5", pictures[:1], num_beams=2)
    assert ours("<image> w9 <image>", image=["0.png", "1.png"]) == [eager("<image> w9 <image>", pictures)]
    assert ours("w10 w11") == [eager("w10 w11")]
    assert "2 places for a picture" in command("generate", "out", "<image> <image>", "--image", "0.png", status=1).err


def test_a_diffusers_pipeline_gives_eagers_picture(workspace, command):
    pipeline = checkpoints.save_stable_diffusion("source")
    command("export", "source", "-o", "out")
    options = {"height": 24, "width": 16, "num_inference_steps": 3, "output_type": "pt"}
    expected = pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images
    text, unet, decoder = (exporter.load(f"out/{name}/model.onnx") for name in ("text_encoder", "unet", "vae_decoder"))
    pipeline.text_encoder.forward = lambda ids, **_: [text(ids)["last_hidden_state"]]
    pipeline.unet.forward = lambda x, t, encoder_hidden_states, **_: [
        unet(x, t.float(), encoder_hidden_states)["out_sample"]
    ]
    pipeline.vae.decode = lambda latent, **_: [decoder(latent)["sample"]]
    got = pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert all((workspace / "out" / name).is_file() for name in ("model_index.json", "vae_encoder/config.json"))
    assert [part.role for part in resolve("source/vae").parts] == ["vae_encoder", "vae_decoder"]
    assert "_name_or_path" not in (workspace / "out/unet/config.json").read_text()
    assert list(resolve("source/unet").parts[0].kwargs) == ["sample", "timestep", "encoder_hidden_states"]
    file = workspace / "source/text_encoder/model.safetensors"
    safetensors.torch.save_file(dict(list(safetensors.torch.load_file(file).items())[1:]), file)
    assert "text_encoder has no weights for" in command("export", "source", "-o", "out", status=1).err


def test_an_export_replaces_only_the_files_of_the_model_that_it_replaces(workspace, command, saved):
    command("export", saved("gpt2"), "-o", "out", "--no-verify")
    genai = json.loads((workspace / "out/genai_config.json").read_text())
    assert (genai["model"]["decoder"]["num_hidden_layers"], genai["search"]["past_present_share_buffer"]) == (2, False)
    command("export", saved("vit"), "-o", "out", "--no-verify")
    assert transformers.AutoConfig.from_pretrained("out").model_type == "vit"
    assert not (workspace / "out/genai_config.json").exists() and not (workspace / "out/tokenizer.json").exists()
    (workspace / "out/config.json").write_text("mine")
    assert "'config.json' there" in command("export", saved("vit"), "-o", "out", "--no-verify", status=1).err
    assert (workspace / "out/config.json").read_text() == "mine"


def test_the_hub_layout_keeps_each_precision_beside_the_others(workspace, command, saved):
    source = shutil.copytree(saved("distilbert"), workspace / "source")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    for dtype in ("float32", "float16"):
        command("export", source, "-o", "out", "--layout", "hub", "--dtype", dtype, "--no-verify")
    assert sorted(path.name for path in (workspace / "out/onnx").iterdir()) == ["model.onnx", "model_fp16.onnx"]
    config = json.loads((workspace / "out/tokenizer_config.json").read_text())
    assert (config["chat_template"], config["tokenizer_class"]) == ("{{ messages }}", "PreTrainedTokenizerFast")
    assert "writes a folder" in command("export", source, "-o", "net.onnx", "--layout", "hub", status=1).err
