"""The path of each module, and the module of each parameter."""

import functools
import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch

from stepstats import torch_private

_WRAPPERS = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
_MAX_ROOTS = 256

_module_keys = itertools.count(1)


class CalledModules:
    """Keys for modules, which are held weakly: a program may make and drop copies of its model within a step."""

    def __init__(self) -> None:
        self.keys: dict[int, int] = {}  # By id, for as long as the module lives. No key is 0.
        self._paths: dict[int, str] = {}
        self._modules: dict[int, tuple[weakref.ref[Any], str]] = {}

    def key_of(self, module: Any) -> int:
        """The modules inside a new one get paths now, in case they are gone by the end of the step."""
        if id(module) not in self.keys:
            for name, each in torch.nn.Module.named_modules(module):
                if id(each) not in self.keys:
                    key = next(_module_keys)
                    # The callback is C code, since one in Python would swallow a Ctrl-C.
                    reference = weakref.ref(each, functools.partial(self.keys.pop, id(each)))
                    self._modules[key] = reference, type(each).__name__
                    self._paths[key] = join(type(module).__name__, name.replace(".", "/"))
                    self.keys[id(each)] = key
        return self.keys[id(module)]

    def __len__(self) -> int:
        return len(self._modules)

    def alive(self, keys: Iterable[int]) -> list[Any]:
        return [module for key in dict.fromkeys(keys) if (module := self._modules[key][0]()) is not None]

    def path_if_gone(self, key: int, caller: str) -> str:
        path = self._paths[key]
        return path if "/" in path else join(caller, path)


class Models:
    """The outermost modules that we know of, held weakly. Each keeps the name that it is first given."""

    def __init__(self, given: object) -> None:
        self._roots: dict[int, tuple[weakref.ref[Any], str | None]] = {}
        if isinstance(given, torch.nn.Module):
            self.add(given, "")
        elif isinstance(given, Mapping):
            for name, module in given.items():
                self.add(module, str(name))
        elif isinstance(given, (list, tuple)):
            for module in given:
                self.add(module)

    def add(self, module: Any, name: str | None = None) -> None:
        known = self._roots.get(id(module))
        is_new = known is None or known[0]() is not module or (known[1] is None and name is not None)
        if is_new and isinstance(module, torch.nn.Module):
            if len(self._roots) >= _MAX_ROOTS:  # Some programs make a loss module in every step.
                self._roots = {key: root for key, root in self._roots.items() if root[0]() is not None}
            if len(self._roots) < _MAX_ROOTS:
                self._roots[id(module)] = weakref.ref(module), name

    def alive(self) -> list[tuple[Any, str | None]]:
        return [(module, name) for reference, name in list(self._roots.values()) if (module := reference()) is not None]

    def index(self, also: Iterable[Any] = ()) -> "ModuleIndex":
        """Of the known models, and of these modules, around which nothing else was called."""
        for module in also:
            self.add(module)
        index, roots = ModuleIndex(), self.alive()
        for module, name in roots:
            if name is not None:
                index.add_root(module, name)

        unnamed = outermost(module for module, name in roots if name is None and not index.adopt(module))
        weighted = list(filter(has_parameters, unnamed))
        if len(weighted) > 1:  # They may be the parts of one model that is not called itself, as in Lightning.
            parts = set(map(id, weighted))
            holders = [each for each in live_modules() if len(parts.intersection(map(id, each.modules()))) > 1]
            unnamed = outermost((*holders, *unnamed))
            weighted = list(filter(has_parameters, unnamed))

        is_only_model = len(weighted) == 1 and not any(name is not None for _, name in roots)
        for module in sorted(unnamed, key=has_parameters, reverse=True):
            name = type(unwrapped(module)).__name__
            if has_parameters(module):
                name = "" if is_only_model else _first_unused(name, index.modules)
                self._roots[id(module)] = weakref.ref(module), name
            index.add_root(module, name)
        for module, _ in roots:
            index.adopt(module)
        return index


class ModuleIndex:
    """Keyed by id, since a module may define equality. It holds the modules, and so is not kept beyond a step."""

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self.modules: dict[str, Any] = {}
        self.tensors: dict[int, tuple[str, str, Any]] = {}  # Parameters and buffers: module path, name, tensor.
        self._held: list[Any] = []
        self._all_paths: dict[int, list[str]] = {}
        self._chains: dict[tuple[int, ...], str] = {}

    def add_root(self, module: Any, name: str) -> bool:
        """False if it was known, or only wraps one that was."""
        if self.adopt(module):
            return False
        self._add(module, name, frozenset())
        return True

    def adopt(self, module: Any) -> bool:
        """If this is a known module in any number of wrappers, give them its path."""
        layers = list(_layers(module))
        if (path := self.paths.get(id(layers[-1]))) is None:
            return False
        for layer in layers:
            self.paths.setdefault(id(layer), path)
        self._held += layers
        return True

    def path_of(self, chain: tuple[int, ...], modules: CalledModules) -> str:
        """Of the last in a chain of calls. A module that is registered in several places is found under its caller."""
        if (path := self._chains.get(chain)) is None:
            caller = self.path_of(chain[:-1], modules) if len(chain) > 1 else ""
            path = modules.path_if_gone(chain[-1], caller)
            for module in modules.alive(chain[-1:]):
                # One that is registered nowhere and has no weights is only a function, which others may call too.
                if id(module) not in self.paths and (len(chain) == 1 or has_parameters(module)):
                    self.add_root(module, _first_unused(join(caller, type(module).__name__), self.modules))
                nested = (each for each in self._all_paths.get(id(module), ()) if each.startswith(f"{caller}/"))
                path = next(nested, self.paths.get(id(module), caller))
            self._chains[chain] = path
        return path

    def every_module(self) -> list[Any]:
        """With the wrappers, which have no paths of their own."""
        return self._held

    @staticmethod
    def local_shape(tensor: Any) -> tuple[int, ...] | None:
        """A DTensor's is that of this rank's part."""
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
            return None
        return tuple(torch_private.Tensors.local_part(tensor).shape)

    def trainable_parameters(self) -> dict[str, int]:
        """Each module's own. One that is shared counts where it comes first."""
        counts: Counter[str] = Counter()
        for path, _, tensor in self.tensors.values():
            if tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor):
                counts[path] += tensor.numel()
        return dict(counts)

    def tensor_names(self, *, without: Container[int]) -> dict[str, list[str]]:
        """Of each module's own parameters and buffers, except those with these ids."""
        names: dict[str, list[str]] = {}
        for key, (path, name, _) in self.tensors.items():
            if key not in without:
                names.setdefault(path, []).append(name)
        return names

    def _add(self, module: Any, path: str, around: frozenset[int]) -> None:
        if id(module) in around:
            return
        self._held.append(module)
        self.paths.setdefault(id(module), path)
        self._all_paths.setdefault(id(module), []).append(path)
        self.modules[path] = module
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            self.tensors.setdefault(id(tensor), (path, name, tensor))
        for name, child in module.named_children():
            self._add(child, path if _is_wrapped(module, name) else join(path, name), around | {id(module)})


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def live_modules() -> list[Any]:
    """All in the process. This takes a tenth of a second."""
    objects = gc.get_objects()
    # The loop is in C, since a profiler with stacks would record each of its million calls.
    is_module = map(issubclass, map(type, objects), itertools.repeat(torch.nn.Module))
    return [each for each in itertools.compress(objects, is_module) if "training" in vars(each)]


def has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def unwrapped(module: Any) -> Any:
    return list(_layers(module))[-1]


def outermost(modules: Iterable[Any]) -> list[Any]:
    """In their order, without those that are inside another or only wrap one."""
    modules, seen = list(modules), ModuleIndex()
    largest_first = sorted(modules, key=lambda each: -len(list(each.modules())))
    kept = {id(module) for module in largest_first if seen.add_root(module, "")}
    return list({id(module): module for module in modules if id(module) in kept}.values())


def _first_unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _layers(module: Any) -> Iterator[Any]:
    while module is not None:
        yield module
        module = next((child for name, child in module.named_children() if _is_wrapped(module, name)), None)


def _is_wrapped(parent: Any, name: str) -> bool:
    """Wrappers are left out of paths, so that names do not change with torch.compile, DDP or FSDP."""
    return name in torch_private.WRAPPED_CHILDREN or (name == "module" and isinstance(parent, _WRAPPERS))
