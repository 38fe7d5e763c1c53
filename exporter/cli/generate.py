"""`onnx-ops generate`: stream text from an exported model."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import time
from pathlib import Path

from exporter.cli import Commands, add_provider_option
from exporter.cli.console import FORMAT_VERSION
from exporter.errors import InvalidInputError
from exporter.generation.request import DEFAULT_NEW_TOKENS, Generation, Request


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "generate",
        help="stream text from an exported language, vision or speech model",
        description="Generate text with a model from `onnx-ops export`, on ONNX Runtime alone.",
    )
    parser.add_argument("model", nargs="?", help="the ONNX file (of an encoder-decoder, the decoder's), or its folder")
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="several run as one batch; - is standard input")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code saved with the tokenizer")
    add_provider_option(parser)
    add = parser.add_argument_group("the input").add_argument
    add("-p", "--prompt", action="append", default=[], help="the same as PROMPT")
    add("--chat", action="store_true", help="send each prompt as a user's message, in the chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--messages", metavar="FILE", help="the chat so far, as a JSON list of roles and contents")
    add("--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated")
    add("--audio", action="extend", nargs="+", default=[], metavar="FILE", help="WAV, FLAC, MP3 or Ogg, of any length")
    add("--language", metavar="CODE", help="of the speech, as in 'en' (default: detected)")
    add("--translate", action="store_true", help="write the speech in English")
    add("--timestamps", action="store_true", help="print each segment of the speech with its times")
    add = parser.add_argument_group("the search").add_argument
    add("-n", "--max-new-tokens", type=int, metavar="N", help=f"(default: {DEFAULT_NEW_TOKENS})")
    add("--stop", action="append", default=[], metavar="TEXT", help="end once this is written; may be repeated")
    add("--num-beams", type=int, metavar="N", help="beam search")
    add("--temperature", type=float, metavar="T", help="sample, instead of taking the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--checkpoint-sampling", action="store_true", help="sample or search as the checkpoint's own settings say")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from exporter.hub.sources.resolving import require_hub_extra

    if options.model is None:
        if len(options.audio) < 2:
            raise InvalidInputError("name the model: its ONNX file, or its folder")
        options.model = options.audio.pop()  # in `--audio FILE MODEL`, the flag took both
    flags = {field.name: getattr(options, field.name) for field in dataclasses.fields(Request)}
    flags.update(prompts=_prompts(options), messages=_messages(options.messages))
    request = Request(**flags)
    require_hub_extra("generating text")
    from exporter.generation.text_generator import TextGenerator
    from exporter.text import counted

    console = options.console
    generator = TextGenerator(options.model, options.provider, trust_remote_code=options.trust_remote_code)
    started = time.perf_counter()
    results = generator.generate(request, None if request.timestamps else lambda text: console.generated(text, end=""))
    seconds, provider = time.perf_counter() - started, generator.graphs.decoder.provider
    if len(results) == 1 and not request.timestamps:
        console.result("")  # it was streamed
    else:
        for number, result in enumerate(results, 1):
            for line in _timed_lines(result) if request.timestamps else [result.text]:
                console.generated(f"[{number}] {line}" if len(results) > 1 else line)
    count = sum(len(result.tokens) for result in results)
    console.progress(
        f"{counted(count, 'token')} in {seconds:.1f} s on {provider.upper()}: {count / seconds:.1f} a second"
    )
    found = list(map(dataclasses.asdict, results))
    console.data({"format_version": FORMAT_VERSION, "provider": provider, "seconds": seconds, "results": found})


def _prompts(options: argparse.Namespace) -> list[str]:
    prompts = options.prompts + options.prompt
    if "-" in prompts:
        piped = _standard_input()
        return [piped if prompt == "-" else prompt for prompt in prompts]
    if prompts or options.messages or options.audio or options.image or not sys.stdin or sys.stdin.isatty():
        return prompts
    return list(filter(None, [_standard_input()]))


def _standard_input() -> str:
    """Without the line break that ends the last line."""
    try:
        text = sys.stdin.read()
        text.encode()
    except UnicodeError:
        raise InvalidInputError(f"standard input is not {sys.stdin.encoding} text") from None
    except OSError:
        return ""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


def _messages(file: str | None) -> object:
    if file is None:
        return None
    from exporter.hub.input_files import read_json

    content = read_json(Path(file))
    return (content.get("messages") if isinstance(content, dict) else content) or []


def _timed_lines(result: Generation) -> list[str]:
    return [
        f"[{_clock(segment.start)} --> {_clock(segment.end)}] {segment.text.strip()}" for segment in result.segments
    ]


def _clock(seconds: float) -> str:
    return f"{int(seconds // 60):02}:{seconds % 60:05.2f}"
