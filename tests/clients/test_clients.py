"""The programs that people load ONNX folders with agree with PyTorch on ours, or refuse them."""

import subprocess

import numpy as np
import pytest
import torch
import transformers

import exporter
from exporter.generation.media import read_audio
from tests import checkpoints

pytestmark = pytest.mark.clients

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
T5, FLAN, WHISPER = "google-t5/t5-small", "google/flan-t5-small", "openai/whisper-tiny"
HUB, SERVING = ("--layout", "hub"), ("--target", "cpu", "--serving")

TEXTS = ["A cat sleeps.", " ".join(f"Sentence {number} is about topic {number * 7}." for number in range(150))]
PROMPTS = ["The history of the bicycle begins", "Once"]
ORDERS = ["translate English to German: The house is wonderful, and large.", "translate English to French: Thanks."]


def eager_embeddings(name, texts=TEXTS):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode(texts)


def eager_tokens(name, texts, **options):
    is_pair = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if is_pair else "left")
    tokenizer.pad_token = tokenizer.pad_token if is_pair else tokenizer.eos_token
    loader = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return loader.from_pretrained(name, dtype=torch.float32).generate(**inputs, max_new_tokens=20, **options).tolist()


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run(["espeak-ng", "-w", path, "The weather is fine today, so we will walk to the river."], check=True)
    return read_audio(path, 16000)


@pytest.mark.parametrize("name", [MINILM, MPNET])
@pytest.mark.parametrize("title", ["sentence-transformers", "fastembed"])
def test_embeddings_of_short_and_overlong_texts(client, exported, title, name):
    np.testing.assert_allclose(
        client(title, exported(name), "embeddings", texts=TEXTS), eager_embeddings(name), atol=1e-5
    )


@pytest.mark.parametrize(
    ("title", "replacing"),
    [
        ("sentence-transformers", {}),
        ("fastembed", {'"model.onnx"': '"onnx/model.onnx"'}),
        ("transformers.js: an embedder", {}),
    ],
)
def test_embeddings_from_the_hub_layout(client, exported, title, replacing):
    texts = PROMPTS if "transformers.js" in title else TEXTS  # it cuts the last token off an overlong text
    got = client(title, exported(MINILM, *HUB), "embeddings", replacing, texts=texts)
    np.testing.assert_allclose(got, eager_embeddings(MINILM, texts), atol=1e-5)


@pytest.mark.parametrize(("name", "flags"), [(SMOLLM2, ()), (SMOLLM2, HUB), (SMOLLM2, SERVING), (GPT2, ())])
def test_optimum_on_a_decoder(client, exported, name, flags):
    assert client("optimum: a decoder", exported(name, *flags), "tokens", texts=PROMPTS) == eager_tokens(name, PROMPTS)


@pytest.mark.parametrize("name", [T5, FLAN])
def test_optimum_on_t5_with_beams(client, exported, name):
    got = client("optimum: an encoder-decoder", exported(name, *HUB), "tokens", texts=ORDERS)
    assert got == eager_tokens(name, ORDERS, num_beams=4)


def test_optimum_on_a_decoder_with_other_heads_than_its_encoder(client, exported, tmp_path):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(
        vocab_size=128, encoder_attention_heads=4, decoder_attention_heads=2, init_std=0.5, **sizes
    )
    for saved in (transformers.BartForConditionalGeneration(config), checkpoints.word_tokenizer()):
        saved.save_pretrained(tmp_path / "source")
    texts, loading = ["w5 w6 w7", "w9"], {"(texts,": "(texts, return_token_type_ids=False,"}
    got = client("optimum: an encoder-decoder", exported(tmp_path / "source", *HUB), "tokens", loading, texts=texts)
    assert got == eager_tokens(tmp_path / "source", texts, num_beams=4)


def test_optimum_on_whisper(client, exported, speech):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    (tokens,) = model.generate(**processor(speech, sampling_rate=16000, return_tensors="pt"))
    expected = processor.decode(tokens, skip_special_tokens=True)
    assert client("optimum: Whisper", exported(WHISPER, *HUB), "text", samples=speech.tolist()) == expected
    assert "river" in expected


@pytest.mark.parametrize("options", ["", ", use_cache=False"])
def test_optimum_refuses_an_encoder_decoder_in_the_default_layout(client, exported, speech, options):
    loading = {'Seq2Seq.from_pretrained("whisper"': f'Seq2Seq.from_pretrained("whisper"{options}'}
    with pytest.raises(ChildProcessError, match=r"must come from the encoder|Could not find any ONNX"):
        client("optimum: Whisper", exported(WHISPER), "text", loading, samples=speech.tolist())


def test_optimum_on_a_diffusion_pipeline(client, exported, tmp_path):
    pipeline = checkpoints.save_stable_diffusion(tmp_path / "source")
    expected = pipeline("a cat", num_inference_steps=3, generator=torch.manual_seed(0), output_type="np").images
    got = client("optimum: a diffusion pipeline", exported(tmp_path / "source"), "pictures")
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(("name", "flags"), [(SMOLLM2, ()), (SMOLLM2, SERVING[:2]), (SMOLLM2, SERVING), (GPT2, ())])
@pytest.mark.parametrize("texts", [PROMPTS[:1], PROMPTS], ids=["alone", "batch"])
def test_onnxruntime_genai(client, exported, name, flags, texts):
    end = transformers.AutoTokenizer.from_pretrained(name).eos_token_id
    for text, row in zip(
        texts, client("onnxruntime-genai", exported(name, *flags), "tokens", texts=texts), strict=True
    ):
        expected = [token for token in eager_tokens(name, [text])[0] if token != end]
        assert [token for token in row if token != end][: len(expected)] == expected


def test_transformers_js_on_a_decoder(client, exported):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question = "Why is the sky blue?"
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    expected = tokenizer.decode(eager_tokens(SMOLLM2, [chat])[0][-20:])
    assert client("transformers.js: a decoder", exported(SMOLLM2, *HUB), "text", texts=[question]) == expected


@pytest.mark.parametrize("name", [T5, FLAN])
def test_transformers_js_on_t5(client, exported, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = tokenizer.batch_decode(eager_tokens(name, ORDERS[:1]), skip_special_tokens=True)[0]
    assert client("transformers.js: an encoder-decoder", exported(name, *HUB), "text", texts=ORDERS) == expected


@pytest.mark.parametrize(
    ("name", "file"),
    [(MINILM, "model"), (SMOLLM2, "model"), (GPT2, "model"), (T5, "encoder_model"), (T5, "decoder_model")],
)
def test_onnx_runtimes_quantizer(client, exported, tmp_path, name, file):
    client("ONNX Runtime's quantizer", exported(name), "None", {"/model.onnx": f"/{file}.onnx"})
    original = exported(name) / f"{file}.onnx"
    assert (tmp_path / "quantized.onnx").stat().st_size < 0.6 * original.stat().st_size
    if name == MINILM:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(
            TEXTS, padding=True, return_tensors="pt", truncation=True
        )
        got, expected = (
            exporter.load(one)(**inputs)["sentence_embedding"] for one in (tmp_path / "prepared.onnx", original)
        )
        torch.testing.assert_close(got, expected)
    for one in tmp_path.glob("*.onnx"):
        one.unlink()
