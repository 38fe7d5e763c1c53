"""`exporter.generate`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from exporter.generation.request import File, Generation, Message, Request
from exporter.hub.sources.resolving import require_hub_extra

_Path = TypeVar("_Path", bound=os.PathLike[str])


def generate(
    model: File,
    prompts: str | Sequence[str] = (),
    *,
    chat: bool = False,
    system: str | None = None,
    messages: Sequence[Message] | None = None,
    audio: File | Sequence[File] = (),
    image: File | Sequence[File] = (),
    language: str | None = None,
    translate: bool = False,
    timestamps: bool = False,
    max_new_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    num_beams: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    checkpoint_sampling: bool = False,
    on_text: Callable[[str], object] | None = None,
    provider: str = "auto",
    trust_remote_code: bool = False,
) -> list[Generation]:
    """Generate text with the folder or file from `onnx-ops export`. Arguments mean what the command's flags do.

    Returns one result for each prompt, sound or picture, with `text`, `tokens` and, with timestamps, `segments`.
    Where there is one result, `on_text` is called with each piece of its text as that is known.
    """
    request = Request(
        prompts=_listed(prompts),
        chat=chat,
        system=system,
        messages=messages,
        audio=_listed(audio),
        image=_listed(image),
        language=language,
        translate=translate,
        timestamps=timestamps,
        max_new_tokens=max_new_tokens,
        stop=_listed(stop),
        num_beams=num_beams,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        checkpoint_sampling=checkpoint_sampling,
    )
    require_hub_extra("generating text")
    from exporter.generation.text_generator import TextGenerator

    return TextGenerator(model, provider, trust_remote_code=trust_remote_code).generate(request, on_text)


def _listed(given: str | _Path | Sequence[str | _Path]) -> list[str | _Path]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)
