"""Size, loss and speed of a language model's files beside those of onnxruntime-genai's builder, in its runtime.

    python -m models.decode_benchmark FOLDER [--model NAME] [--threads N]

The files are built in FOLDER, unless they are there already. Install onnxruntime-genai with --no-deps, or it replaces
onnxruntime-gpu. The files take turns, and a rate is the median of the rounds after the first.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import onnxruntime_genai as genai
import torch
import transformers

from exporter.text import print_table

PROMPT, WRITTEN = 512, 64  # tokens, for speed
PASSAGES, PASSAGE, EVERY = 16, 128, 4  # for the loss, which is taken after every fourth token


def build(name: str, root: Path) -> list[Path]:
    checkpoint = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    ours = ["exporter", "export", name, "--target", "cpu", "--serving"]
    theirs = ["onnxruntime_genai.models.builder", "-i", checkpoint, "-e", "cpu", "-c", str(root / "cache"), "-p"]
    commands = {
        root / "genai-float32": [*theirs, "fp32"],
        root / "onnx-ops-float32": ours,
        root / "genai-int4": [*theirs, "int4"],
        root / "onnx-ops-int4": [*ours, "--quantize", "int4"],
    }
    for folder, command in commands.items():
        if not (folder / "genai_config.json").exists():
            subprocess.run([sys.executable, "-m", *command, "-o", str(folder)], check=True, stdout=sys.stderr)
    return list(commands)


class Served:
    def __init__(self, folder: Path, threads: int) -> None:
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = genai.Model(config)
        self.megabytes = sum(file.stat().st_size for file in folder.glob("model.onnx*")) / 1e6

    def start(self, length: int) -> genai.Generator:
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        return genai.Generator(self.model, parameters)

    def log_probabilities(self, passages: torch.Tensor) -> torch.Tensor:
        logits = []
        for passage in passages:
            generator = self.start(PASSAGE + 1)
            for tokens in passage.split(EVERY):
                generator.append_tokens(tokens.numpy())
                logits.append(torch.tensor(generator.get_output("logits")[0, -1]))
        return torch.stack(logits).log_softmax(-1)

    def rates(self, prompt: torch.Tensor) -> tuple[float, float]:
        """Tokens a second: of the prompt, and of those that it writes."""
        generator, times = self.start(PROMPT + WRITTEN + 1), [time.perf_counter()]
        generator.append_tokens(prompt.numpy())
        for _ in range(WRITTEN + 1):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return PROMPT / (times[1] - times[0]), WRITTEN / (times[-1] - times[1])


@torch.no_grad()
def eager_log_probabilities(name: str, passages: torch.Tensor) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    run = functools.partial(model, logits_to_keep=torch.arange(EVERY - 1, PASSAGE, EVERY))
    return run(passages).logits.flatten(0, 1).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    files = {folder.name: Served(folder, options.threads) for folder in build(options.model, options.folder)}
    manual = " ".join(word for topic in ("types", "specialnames") for word in topics[topic].split())  # Python's own
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(manual, return_tensors="pt", truncation=True, max_length=PASSAGES * PASSAGE).input_ids[0]
    rounds = [{name: file.rates(tokens[:PROMPT]) for name, file in files.items()} for _ in range(options.rounds)]
    passages = tokens.view(PASSAGES, PASSAGE)
    expected, rows = eager_log_probabilities(options.model, passages), []
    for name, file in files.items():
        actual = file.log_probabilities(passages)
        kl = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
        same = (actual.argmax(-1) == expected.argmax(-1)).double().mean()
        prefill, decode = map(statistics.median, zip(*(one[name] for one in rounds[1:]), strict=True))
        rows.append([name, f"{file.megabytes:.0f}", f"{kl:.3f}", f"{same:.0%}", f"{prefill:.0f}", f"{decode:.1f}"])
    print_table(["files", "MB", "KL", "same top token", "prefill, tokens/s", "decode, tokens/s"], rows)


if __name__ == "__main__":
    main()
