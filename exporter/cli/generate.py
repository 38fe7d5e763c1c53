"""`onnx-ops generate`: stream text from an exported model."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence

from exporter.cli import Commands, add_provider_option
from exporter.errors import InvalidInputError


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "generate",
        help="stream text from an exported language or speech model",
        description="Generate text with a model from `onnx-ops export`, on ONNX Runtime alone.",
    )
    parser.add_argument("model", help="the ONNX file (of an encoder-decoder, the decoder's), or its folder")
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="several run as one batch")
    parser.add_argument("-p", "--prompt", action="append", default=[], help="the same as PROMPT")
    parser.add_argument(
        "--chat", action="store_true", help="send each prompt as a user's message, in the chat template"
    )
    parser.add_argument("--audio", metavar="FILE", help="a PCM .wav file, for a speech model")
    parser.add_argument("--language", metavar="CODE", help="of the speech, as in 'en' (default: detected)")
    parser.add_argument("--image", metavar="FILE", help="a picture, for an image-to-text model")
    parser.add_argument("-n", "--max-new-tokens", type=int, default=64, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, metavar="T", help="sample, instead of taking the likeliest token")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code saved with the tokenizer")
    add_provider_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from exporter.hub.sources import require_hub_extra

    _check_ranges(options)
    require_hub_extra("generating text")
    from exporter.generation.sampling import Sampling
    from exporter.generation.text_generator import Request, TextGenerator
    from exporter.text import counted

    temperature = float(bool(options.top_k or options.top_p)) if options.temperature is None else options.temperature
    sampling = Sampling(temperature, options.top_k, options.top_p, options.seed)
    prompts = options.prompts + options.prompt
    request = Request(
        prompts, options.chat, options.audio, options.image, options.language, options.max_new_tokens, sampling
    )
    writer = TextGenerator(options.model, options.provider, trust_remote_code=options.trust_remote_code)
    started = time.perf_counter()
    steps = (step.tolist() for step in writer.tokens(request))
    count = (_print_rows if len(prompts) > 1 else _stream)(steps, writer.text_of)
    seconds, provider = time.perf_counter() - started, writer.generator.decoder.provider.upper()
    print(
        f"{counted(count, 'token')} in {seconds:.1f} s on {provider}: {count / seconds:.1f} a second", file=sys.stderr
    )


def _check_ranges(options: argparse.Namespace) -> None:
    ranges = {
        "max_new_tokens": (1, sys.maxsize),
        "temperature": (0, 100),
        "top_k": (1, sys.maxsize),
        "top_p": (1e-9, 1),
    }
    for name, (low, high) in ranges.items():
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            allowed = f"at least {low}" if high == sys.maxsize else f"between {low:.0f} and {high}"
            raise InvalidInputError(f"--{name.replace('_', '-')} must be {allowed}, not {value}")


def _stream(steps: Iterable[list[int]], text_of: Callable[[Sequence[int]], str]) -> int:
    tokens: list[int] = []
    shown = 0
    for step in steps:
        tokens += step
        settled = text_of(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may span tokens
        print(settled[shown:], end="", flush=True)
        shown = max(shown, len(settled))
    print(text_of(tokens)[shown:])
    return len(tokens)


def _print_rows(steps: Iterable[list[int]], text_of: Callable[[Sequence[int]], str]) -> int:
    rows = list(zip(*steps, strict=True))
    for number, row in enumerate(rows, 1):
        print(f"[{number}] {text_of(row)}")
    return sum(map(len, rows))
