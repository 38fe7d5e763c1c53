"""An attribute or a cache entry that only one path sets."""

from __future__ import annotations

from typing import NoReturn

from exporter.capture.signals import Site
from exporter.capture.tracer import Tracer
from onnx_ops.core.arguments import leaves

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "bool int float index len iter call getitem setitem contains neg abs invert eq ne lt le gt ge"


class OneSided:
    """Harmless while nothing uses it. The first use has the model traced again, without that If or Loop."""

    __slots__ = ("_site", "_tracer")
    __hash__ = object.__hash__

    def __init__(self, tracer: Tracer, site: Site) -> None:
        self._tracer, self._site = tracer, site

    def give_up(self, *_: object) -> NoReturn:
        self._tracer.give_up(self._site, "an attribute that it sets on some paths only is then used")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as when something looks for a protocol
            raise AttributeError(name)
        self.give_up()

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        next(leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, cls)).give_up()


for _name in [*_OTHERS.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(OneSided, f"__{_name}__", OneSided.give_up)
