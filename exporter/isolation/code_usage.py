"""Whose a piece of code is, and which names it uses, by its bytecode."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

import numpy as np
import torch

_OURS = tuple(os.path.join(Path(__file__).parents[2], package, "") for package in ("exporter", "onnx_ops"))
_FRAMEWORKS = tuple(os.path.join(os.path.dirname(package.__file__ or ""), "") for package in (torch, np))
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w*)")
_OUR_TOOLS = ("sympy", "mpmath", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "typing_extensions", "tqdm")
_IMMUTABLE_TYPE = 1 << 8
_ADDING = frozenset(("append", "appendleft", "extend", "add"))
_BY_NAME = frozenset(("getattr", "hasattr", "attrgetter", "methodcaller", "vars", "__dict__", "globals", "eval"))
_STORING_BY_NAME = frozenset(
    ("setattr", "delattr", "__setattr__", "vars", "__dict__", "globals", "exec", "add_module", "register_buffer")
)


class Home(enum.IntEnum):
    OURS = 0
    FRAMEWORK = 1  # Python's own library, PyTorch, NumPy, and those that we call
    PACKAGE = 2  # any other that is installed
    USER = 3


@functools.cache
def home_of(file: str) -> Home:
    if file.startswith(_OURS):
        return Home.OURS
    if file.startswith(_FRAMEWORKS):
        return Home.FRAMEWORK
    if installed := _INSTALLED.search(file):
        return Home.FRAMEWORK if installed[1] in _OUR_TOOLS else Home.PACKAGE
    return Home.FRAMEWORK if file.startswith(_STANDARD) else Home.USER


def home_of_module(name: object) -> Home:
    if name in sys.builtin_module_names:
        return Home.FRAMEWORK
    return home_of(getattr(sys.modules.get(str(name)), "__dict__", {}).get("__file__") or "")


def is_native(kind: type) -> bool:
    """Whether it is written in C."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def home_of_class(kind: type) -> Home:
    return Home.FRAMEWORK if is_native(kind) else home_of_module(kind.__module__)


def is_models(code: CodeType) -> bool:
    return home_of(code.co_filename) >= Home.PACKAGE


class Usage:
    """What one function may touch when it runs. A string among its constants may be the name of an attribute."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.home, self.is_models = code, home_of(code.co_filename), is_models(code)
        if code.co_filename == "<string>" and code.co_name.startswith("__"):  # written by `dataclasses` or `namedtuple`
            self.home = Home.PACKAGE
        self.texts = frozenset(_texts_in(code.co_consts))
        self.names = self.texts.union(code.co_names, code.co_freevars)
        self.reads_by_name = self.is_models and not _BY_NAME.isdisjoint(code.co_names)
        self.stores_by_name = self.is_models and not _STORING_BY_NAME.isdisjoint(code.co_names)

    @functools.cached_property
    def instructions(self) -> list[dis.Instruction]:
        return [step for step in dis.get_instructions(self.code) if step.opname != "EXTENDED_ARG"]

    @functools.cached_property
    def stored(self) -> frozenset[str]:
        stores = (step for step in self.instructions if step.opname.startswith(("STORE_", "DELETE_")))
        return frozenset(step.argval for step in stores if step.opname.endswith(("ATTR", "GLOBAL", "DEREF")))

    @functools.cached_property
    def stores_items(self) -> bool:
        return any(step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") for step in self.instructions)

    @functools.cached_property
    def has_while(self) -> bool:
        heads = {step.offset for step in self.instructions if step.opname in ("FOR_ITER", "SEND")}
        return any(
            "BACKWARD" in step.opname and heads.isdisjoint((step.argval, step.argval + 2)) for step in self.instructions
        )

    @functools.cached_property
    def added_to(self) -> frozenset[str]:
        """As `log` is in `self.log.append(entry)`."""
        return frozenset(name for name, is_added_to in self._loads() if is_added_to)

    @functools.cached_property
    def read(self) -> frozenset[str]:
        """For anything but adding to them."""
        return self.texts.union(name for name, is_added_to in self._loads() if not is_added_to)

    def line_with(self, name: str, *, stores: bool) -> int | None:
        uses = (step for step in self.instructions if step.argval == name and ("STORE" in step.opname or not stores))
        return next((step.positions.lineno for step in uses if step.positions and step.positions.lineno), None)

    def _loads(self) -> Iterator[tuple[str, bool]]:
        for step, following in itertools.pairwise(self.instructions):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "IMPORT_FROM"):
                yield step.argval, following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _ADDING


def usage_of(code: CodeType) -> Usage:
    return _usage_of(code, code.co_filename)  # equal code may come from two files


@functools.lru_cache(maxsize=4096)
def _usage_of(code: CodeType, _: str) -> Usage:
    return Usage(code)


def _texts_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _texts_in(constant)
