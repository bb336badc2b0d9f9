"""Hashes what a Python object computes: its bytecode, and the values and functions that the code refers to.

Names of local variables, comments and line numbers do not count. Installed libraries count by name only.
"""

import argparse
import dataclasses
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from maxdeck.engine.storage.digests import digest_of

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, np.dtype)
_CONTAINERS = (SimpleNamespace, argparse.Namespace, jax.custom_vjp, jax.custom_jvp)


def code_digest(value: object) -> str:
    """Returns the digest of an object's code. It names the Python version, since bytecode differs between versions."""
    return f"{sys.implementation.cache_tag}:{digest_of(_described(value, ()))}"


def _described(value: Any, parents: tuple[int, ...]) -> Any:
    """Returns JSON data for a value. `parents` are the ids of the values that lead to it, which ends cycles."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in parents:
        return "cycle"
    describe = functools.partial(_described, parents=(*parents, id(value)))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        return [array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, Mapping):
        return [[describe(key), describe(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(digest_of(describe(item)) for item in value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, describe(value.co_consts)]
    return describe(_parts(value))


def _parts(value: Any) -> Any:
    """Returns the values that determine what a function, class or instance does."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property | functools.cached_property):
        return value.fget if isinstance(value, property) else value.func
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        return _function_parts(value)
    if dataclasses.is_dataclass(value):
        return [type(value), {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}]
    wrapped = getattr(value, "__wrapped__", None)
    if isinstance(value, _CONTAINERS) or not _is_library(type(value).__module__):
        return [type(value), getattr(value, "__dict__", None)]
    if wrapped is not None and not _is_library(getattr(wrapped, "__module__", None)):  # As by `jax.jit`.
        return wrapped
    return getattr(value, "__name__", type(value).__name__)


def _function_parts(function: FunctionType) -> list[Any]:
    names = sorted(_names_in(function.__code__))
    referred = {name: function.__globals__[name] for name in names if name in function.__globals__}
    own_modules = [x for x in referred.values() if isinstance(x, ModuleType) and not _is_library(x.__name__)]
    attributes = [{name: vars(module)[name] for name in names if name in vars(module)} for module in own_modules]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, referred, attributes]


def _class_parts(kind: type) -> list[Any]:
    own = (base for base in kind.__mro__ if not _is_library(base.__module__))
    members = [
        {name: x for name, x in vars(base).items() if name == "__call__" or not name.startswith(("__", "_abc_"))}
        for base in own
    ]
    return [kind.__name__, members]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if package == "maxdeck" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and file.startswith(_LIBRARY_FOLDERS)
