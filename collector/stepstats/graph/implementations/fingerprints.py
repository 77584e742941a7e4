"""A digest of what a callable does, which changes when its code or that of its helpers does."""

import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = bool, int, float, complex, str, bytes, type(None)
# Where wrappers keep the function or the source that they wrap: jit and compile, partial, Triton, RawKernel.
_WRAPPED = ("__wrapped__", "__func__", "func", "args", "keywords", "py_func", "fn", "code", "operation")
_MAX_OBJECTS = 20_000


def fingerprint(callables: Iterable[Any]) -> str:
    """An installed library counts by its version. Line numbers, comments and mutable globals do not count."""
    digest, pending = hashlib.sha256(sys.version.encode()), list(callables)
    roots, seen = set(map(id, pending)), dict[int, Any]()
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            digest.update(f"{value:x};".encode() if type(value) is int else f"{value!r};".encode(errors="replace"))
        elif id(value) not in seen:
            seen[id(value)] = value  # Held, or its id could be given to another.
            pending += _parts(value, id(value) in roots)
    return digest.hexdigest()


def _parts(value: Any, is_candidate: bool) -> Iterator[Any]:
    if isinstance(value, types.CodeType):
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, tuple):
        yield from value
    elif isinstance(value, frozenset):
        yield from sorted(repr(each) for each in value if isinstance(each, _PLAIN))
    elif isinstance(value, types.ModuleType):
        yield from (value.__name__, _version(value.__name__))
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value, is_candidate)
    elif isinstance(value, type):
        yield value.__qualname__
        if not _is_installed(sys.modules.get(value.__module__)):
            yield from (*value.__bases__, *(each for each in vars(value).values() if callable(each)))
    elif callable(value) or hasattr(value, "__wrapped__"):
        yield from (type(value), str(getattr(value, "__name__", "")), _version(getattr(value, "__module__", None)))
        for name in _WRAPPED:
            part = getattr(value, name, None)
            yield tuple(part.items()) if isinstance(part, dict) else part
        settings = getattr(value, "__dict__", {}).items()
        yield from (item for item in settings if isinstance(item[1], _PLAIN) and not item[0].startswith("_"))
        yield tuple(each.function for each in getattr(value, "candidates", ())) if _is_interface(value) else None


def _of_function(function: types.FunctionType, is_candidate: bool) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if function.__code__.co_filename.startswith(_INSTALLED) and not is_candidate:
        yield from (function.__qualname__, _version(function.__module__))
        return
    yield from (function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    names, codes = dict[str, None](), [function.__code__]
    for code in codes:  # It grows on the way.
        names |= dict.fromkeys(code.co_names)
        codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            continue
    yield from used
    for module in used:  # It grows too: `package.module.helper(x)`.
        if isinstance(module, types.ModuleType) and not _is_installed(module):
            members = [vars(module)[name] for name in names if name in vars(module)]
            used += (each for each in members if not any(each is other for other in used))
            yield from members


def _is_interface(value: Any) -> bool:
    return type(value).__module__ == f"{__package__}.interface"


def _is_installed(module: types.ModuleType | None) -> bool:
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    return name != "__main__" and (file is None or file.startswith(_INSTALLED))


@functools.cache
def _version(module_name: str | None) -> str:
    return str(getattr(sys.modules.get((module_name or "").partition(".")[0]), "__version__", ""))
