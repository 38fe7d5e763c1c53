"""What to generate from, how, and the result."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence

from exporter.errors import InvalidInputError

File = str | os.PathLike[str]
Message = Mapping[str, object]

DEFAULT_NEW_TOKENS = 64
_RANGES = {
    "max_new_tokens": (1, sys.maxsize),
    "num_beams": (1, 1000),
    "temperature": (0, 100),
    "top_k": (1, sys.maxsize),
    "top_p": (1e-9, 1),
}


@dataclasses.dataclass(frozen=True)
class Request:
    prompts: Sequence[str] = ()
    chat: bool = False
    system: str | None = None
    messages: Sequence[Message] | None = None
    audio: Sequence[File] = ()
    image: Sequence[File] = ()
    language: str | None = None
    translate: bool = False
    timestamps: bool = False
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    num_beams: int | None = None
    temperature: float | None = None  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    checkpoint_sampling: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == sys.maxsize else f"between {low:.0f} and {high}"
                raise InvalidInputError(f"--{name.replace('_', '-')} must be {allowed}, not {value}")
        if not all(self.stop):
            raise InvalidInputError("a --stop string is empty")
        if self.messages is not None and not _is_chat(self.messages):
            raise InvalidInputError('the messages must be a list such as [{"role": "user", "content": "Hello"}]')

    @property
    def is_chat(self) -> bool:
        return self.chat or self.system is not None or self.messages is not None


@dataclasses.dataclass(frozen=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # the new ones
    segments: list[Segment] = dataclasses.field(default_factory=list)  # with timestamps


def _is_chat(messages: object) -> bool:
    if not isinstance(messages, list | tuple) or not messages:
        return False
    return all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str) and len(message) > 1
        for message in messages
    )
