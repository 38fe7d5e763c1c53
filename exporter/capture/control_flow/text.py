"""Text that is made from dynamic numbers. A message shows their formulas; any other use takes their values."""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from exporter.capture.control_flow.messages import is_shown
from exporter.capture.signals import Refusal
from exporter.capture.sources import model_frames
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.code_usage import Home, home_of
from exporter.program import expressions as ex
from exporter.program.expressions import Condition

_MARK = "\uf8ff"  # of private use, so that no text has it
_CONVERSION = re.compile(r"%(?:%|([-+ #0]*\d*(?:\.\d+)?)([a-zA-Z]))")


class _Field(NamedTuple):
    value: Any  # a dynamic number or a traced tensor
    spec: str

    def plain(self) -> str:
        if isinstance(self.value, Traced):
            raise Refusal("the text of a tensor that depends on the inputs is used for more than a message")
        return format(self.value.node.pytype(self.value), self.spec)

    def formula(self) -> str:
        return self.value.described() if isinstance(self.value, Traced) else self.value.node.str()


_fields: contextvars.ContextVar[list[_Field] | None] = contextvars.ContextVar("fields", default=None)


class Text(str):
    """Converted code compares it and looks it up by its numbers. Anything else that reads it fixes them."""

    parts: Sequence[str | _Field]
    is_key = False  # it is known to differ from the other keys of its dict

    def __new__(cls, parts: Sequence[str | _Field]) -> Text:
        text = super().__new__(cls, "".join(part if isinstance(part, str) else part.formula() for part in parts))
        text.parts = [part for part in parts if not isinstance(part, str) or part]
        return text

    def read(self) -> str:
        if active.get() is None or is_shown():
            return str.__str__(self)
        return "".join(part if isinstance(part, str) else part.plain() for part in self.parts)

    def equals(self, other: str) -> Condition:
        fields = [part for part in self.parts if isinstance(part, _Field)]
        if all(isinstance(field.value, torch.SymInt) and field.spec[-1:] in "d0123456789" for field in fields):
            if not isinstance(other, Text):
                return ex.either(*_matches(self.parts, other))
            are_ints = all(isinstance(part.value, torch.SymInt) for part in other.parts if isinstance(part, _Field))
            if are_ints and _outline(self) == _outline(other) and not re.search(r"\0[-\d]*\0", _outline(self)[0]):
                others = (part.value for part in other.parts if isinstance(part, _Field))
                return ex.both(*map(ex.equal, (unwrapped(field.value) for field in fields), map(unwrapped, others)))
        return self.read() == other

    def __format__(self, spec: str) -> str:
        if _fields.get() is None or spec:
            return format(self.read(), spec)
        return "".join(part if isinstance(part, str) else _marked(part) for part in self.parts)

    def __str__(self) -> str:
        return self if _fields.get() is None else format(self)

    def __add__(self, other: str) -> str:
        return joined(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return joined(other, self) if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return id(self) if self.is_key else hash(self.read())

    def __bool__(self) -> bool:
        return True


def _reading(name: str) -> Callable[..., object]:
    def method(self: Text, *args: object, **kwargs: object) -> object:
        return getattr(self.read(), name)(*(arg.read() if isinstance(arg, Text) else arg for arg in args), **kwargs)

    return method


for _name in vars(str).keys() - vars(Text).keys() - {"__getattribute__", "__sizeof__", "maketrans"}:
    setattr(Text, _name, _reading(_name))


def _outline(text: Text) -> tuple[str, list[str]]:
    literal = "".join(part if isinstance(part, str) else "\0" for part in text.parts)
    return literal, [part.spec for part in text.parts if isinstance(part, _Field)]


def _matches(parts: Sequence[str | _Field], text: str) -> Iterator[Condition]:
    """The condition of each way in which the parts can spell the text."""
    if not parts:
        yield not text
    elif isinstance(first := parts[0], str):
        yield from _matches(parts[1:], text[len(first) :]) if text.startswith(first) else ()
    else:
        for end in range(1, min(len(text), 64) + 1):
            number = re.fullmatch(r"\D*?(-?\d[\d,_]*)\D*", text[:end])
            if number and format(value := int(re.sub("[,_]", "", number[1])), first.spec) == text[:end]:
                is_value = ex.equal(unwrapped(first.value), value)
                yield from (ex.both(is_value, rest) for rest in _matches(parts[1:], text[end:]))


def _marked(field: _Field) -> str:
    fields = _fields.get()
    assert fields is not None
    fields.append(field)
    return f"{_MARK}{len(fields) - 1}{_MARK}"


def text_of(value: Any, spec: str = "") -> str:
    """What `repr` and `format` give for a dynamic number or a traced tensor."""
    field, tracer = _Field(value, spec), active.get()
    if _fields.get() is not None:
        return _marked(field)
    if tracer is None or tracer.is_decomposing or tracer.is_lost or is_shown():
        return field.formula()
    return field.formula() if tracer.conditions.converts_caller() else field.plain()


def rendered(function: Callable[..., str], /, *args: object, **kwargs: object) -> str:
    """Calls one of Python's ways to make text."""
    if _fields.get() is not None or active.get() is None:
        return function(*args, **kwargs)
    token = _fields.set(fields := list[_Field]())
    try:
        text = function(*args, **kwargs)
    finally:
        _fields.reset(token)
    if not fields:
        return text
    pieces = text.split(_MARK)
    made = Text([fields[int(piece)] if place % 2 else piece for place, piece in enumerate(pieces)])
    if is_shown():
        return str.__str__(made)
    homes = (home_of(frame.f_code.co_filename) for frame in model_frames())
    if next(filter(None, homes), None) is Home.FRAMEWORK:  # which may hand it to native code in any way
        return made.read()
    if not (tracer := current_tracer()).plan.has_text:
        tracer.plan.has_text = True
        tracer.retrace()
    return made


def reading_texts(function: Callable[..., object]) -> Callable[..., object]:
    """For code that would see only the formulas."""

    def plain(value: object) -> object:
        if callable(value) and getattr(function, "__name__", "") in ("sub", "subn"):  # of `re`
            return lambda match: plain(value(match))
        return tuple(map(plain, value)) if type(value) is tuple else value.read() if isinstance(value, Text) else value

    return lambda *args, **kwargs: function(*map(plain, args), **{name: plain(arg) for name, arg in kwargs.items()})


def formatted(value: object, conversion: int, spec: str) -> str:
    """One field of an f-string."""
    convert = {ord("r"): repr, ord("s"): str, ord("a"): repr}.get(conversion, str)
    if isinstance(value, Traced) and conversion < 0 and not value.ndim and not is_shown():
        value = value.item()
    text = rendered(convert, value) if conversion > 0 else value
    return rendered(lambda: format(text, spec.read() if isinstance(spec, Text) else spec))


def joined(*pieces: str) -> str:
    return join("", pieces)


def join(separator: str, pieces: Iterable[str]) -> str:
    texts = list(pieces)
    return rendered(lambda: separator.join(format(text) if isinstance(text, Text) else text for text in texts))


def modulo(first: Any, second: Any) -> object:
    """`first % second`."""
    if type(first) is not str:
        return first % second
    values = list(second) if isinstance(second, tuple) else [second]
    if not any(isinstance(value, (Traced, *SYMBOLIC)) for value in values):
        return rendered(first.__mod__, second)
    remaining = iter(values)

    def field(match: re.Match[str]) -> str:
        value: Any = None if match[0] == "%%" else next(remaining)
        if not issubclass(type(value), (Traced, *SYMBOLIC)):
            return "%" if match[0] == "%%" else match[0] % (value,)
        if isinstance(value, torch.SymInt) and match[2] in "dis" and re.fullmatch(r"\d*", match[1]):
            return text_of(value, match[1])
        return _marked(_Field(value, "")) if is_shown() else match[0] % (value if match[2] in "sr" else float(value),)

    return rendered(_CONVERSION.sub, field, first)
