"""The calls that nothing undoes, as their effects lie outside Python's objects or reach other threads."""

from __future__ import annotations

import os
import types

from exporter.isolation.code_usage import Home, home_of

_ACTING = {"threading", "concurrent", "multiprocessing", "asyncio", "queue", "subprocess", "socket", "shutil", "pdb"}
_ONLY_ASKING = {
    *("is_set", "is_alive", "done", "empty", "qsize", "current_thread", "main_thread", "name", "which", "gethostname"),
    *("__init__", "__enter__", "__exit__", "__repr__"),
}
_CONFIGURING = {"setLevel", "addHandler", "removeHandler", "addFilter", "removeFilter", "basicConfig", "disable"}
_NATIVE = {
    "builtins": {"breakpoint", "input"},
    "functools": {"cache_clear"},
    "io": {"open"},
    "_io": {"open"},
    os.name: {"remove", "unlink", "rename", "replace", "mkdir", "rmdir", "chdir", "system", "kill", "_exit", "abort"},
    "_queue": {"put", "put_nowait", "get", "get_nowait"},
    "_thread": {"acquire", "release"},
}


def acts_outside(frame: types.FrameType) -> bool:
    """Whether the function is of that kind."""
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    if module == "logging":
        return name in _CONFIGURING
    if module == "torch.serialization":
        return name == "save"
    is_standard = home_of(frame.f_code.co_filename) is Home.FRAMEWORK
    return is_standard and module.partition(".")[0] in _ACTING and name not in _ONLY_ASKING


def native_acts_outside(owner: object, method: str) -> bool:
    """The same for a function or a method that is written in C."""
    module = owner.__name__ if type(owner) is types.ModuleType else type(owner).__module__
    return method in _NATIVE.get(module, ()) and (module != "builtins" or type(owner) is types.ModuleType)
