"""A Python function with several implementations, of which each call gets the fastest for its device and shapes."""

import functools
import inspect
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stepstats.graph.implementations import arrays
from stepstats.graph.implementations.arguments import arrays_in, describe
from stepstats.graph.implementations.fingerprints import fingerprint
from stepstats.graph.implementations.store import Choice, Store, default_folder
from stepstats.graph.implementations.trials import Trial, isolated, leading

_MAX_CHOICES = 4096  # Past this many shapes in one process, timing them costs more than it gains.
_Arguments = tuple[Any, ...]
_trying = threading.RLock()  # Trials borrow the global random generators, and would disturb each other's times.


class Disagreement(UserWarning):
    """Says that a candidate's results differ from those of the reference.

    A call issues it as a warning, and never uses that candidate. `Interface.check()` raises it.
    """


class Candidate(NamedTuple):
    name: str
    function: Callable[..., Any]
    preferred_device: str  # "CPU", "GPU", "TPU" and so on, or "".


class Interface:
    """A function with several implementations. Each call uses the fastest one for its device and shapes.

    Make one with the `interface` decorator. The implementations are called candidates.

    Args:
        reference: The first candidate. The others must have its parameters, and give its results.
        device: The type of device that the reference prefers, such as "GPU".
        rtol: The relative tolerance for comparing results. By default, it depends on the dtype.
        atol: The absolute tolerance. By default, it depends on the dtype and on the size of the elements.
        key: A function of the arguments. Calls for which it returns equal values share one choice. By default,
            the arguments' shapes decide.
        budget_s: For how many seconds to go on timing the candidates, after three rounds.
        measure: Whether to time the candidates at all.
        cache: The folder in which to keep the choices between runs. True is the default folder, and False is none.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        *,
        device: str = "",
        rtol: float | None = None,
        atol: float | None = None,
        key: Callable[..., Hashable] | None = None,
        budget_s: float = 0.25,
        measure: bool = True,
        cache: str | os.PathLike[str] | bool = True,
    ) -> None:
        functools.update_wrapper(self, reference, updated=())
        self.name = _name_of(reference)
        self.candidates = [Candidate(self.name, reference, _device_type(device))]
        self._tolerances, self._key, self._budget_s, self._measures = (rtol, atol), key, budget_s, measure
        self._store = None if cache is False else Store(default_folder() if cache is True else Path(cache))
        self._choices: dict[Hashable, tuple[Callable[..., Any], Choice]] = {}
        self._fingerprint, self._is_trying = "", False
        self._refuted: tuple[str, ...] = ()

    def implementation(self, function: Any = None, /, *, device: str = "", name: str = "") -> Any:
        """Add `function` as a candidate, and return it unchanged. Use this as a decorator.

        `device` is the type of device that the candidate prefers. `name` is by default the function's name, and an
        earlier candidate with the same name is replaced.
        """
        if function is None:
            return functools.partial(self.implementation, device=device, name=name)
        _check_parameters(self.candidates[0], function)
        taken = [each.name for each in self.candidates]
        label = name or _name_of(function)
        if label == self.name or (not name and label in ("_", "<lambda>", "partial") and label in taken):
            label = f"{label}_{len(taken)}"
        with _trying:
            others = [each for each in self.candidates if each.name != label]
            self.candidates = [*others, Candidate(label, function, _device_type(device))]
            self._choices, self._fingerprint, self._refuted = {}, "", ()
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (torch := sys.modules.get("torch")) is not None:
            if torch.compiler.is_dynamo_compiling():
                # It can follow only plain code, and sizes may be symbolic.
                devices = [each.device.type for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
                device = next((kind for kind in devices if kind != "cpu"), "cpu")
                return (self.preferring(device) or self.candidates[0]).function(*args, **kwargs)
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.fx.Proxy):
                    return value.tracer.create_proxy("call_function", self, args, kwargs)
        return self._resolve(args, kwargs)[0](*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """It is pickled and copied by name, as a function is."""
        return str(getattr(self, "__qualname__", self.name))

    def choice(self, *args: Any, **kwargs: Any) -> Choice:
        """Return the candidate that a call with `args` and `kwargs` uses, with the times of all candidates.

        If the choice has not been made yet, it is made now.
        """
        return self._resolve(args, kwargs)[1]

    def known_choice(self, *args: Any, **kwargs: Any) -> Candidate | None:
        """Return the candidate that this run or an earlier one chose for `args` and `kwargs`, or None. Nothing runs."""
        key = self._key_of(args, kwargs)
        choice = self._choices[key][1] if key in self._choices else self._stored(key, args, kwargs)
        return None if choice is None else self._candidate(choice.name)

    def preferring(self, device: str) -> Candidate | None:
        """Return the first candidate that prefers this type of `device` and has failed no check, or None."""
        kind = _device_type(device)
        trusted = [each for each in self.candidates if each.name not in self._refuted]
        return next((each for each in trusted if kind and each.preferred_device == kind), None)

    def equivalents(self, name: str | None = None) -> list[str]:
        """Return the names of all candidates except `name`, which is by default the reference."""
        return [each.name for each in self.candidates if each.name != self._candidate(name or self.name).name]

    def check(self, *args: Any, **kwargs: Any) -> None:
        """Raise Disagreement unless all candidates give the same results for `args` and `kwargs`. Use it in tests."""
        with _trying, isolated():
            trial = Trial(args, kwargs)
            expected = trial.outcome(self.candidates[0].function)
            for each in self.candidates[1:]:
                if difference := expected.difference(trial.outcome(each.function), *self._tolerances):
                    raise Disagreement(f"{each.name} is no implementation of {self.name}: {difference}")

    def _resolve(self, args: _Arguments, kwargs: Mapping[str, Any]) -> tuple[Callable[..., Any], Choice]:
        try:
            return self._choices[key := self._key_of(args, kwargs)]
        except KeyError:
            pass
        except TypeError:  # A size is symbolic: something is tracing the call.
            return self._unmeasured(self._preferred(args, kwargs))
        with _trying:
            if key in self._choices:
                return self._choices[key]
            if self._is_trying:  # A candidate has called the interface.
                return self._unmeasured(self.candidates[0])
            if (choice := self._stored(key, args, kwargs)) is None:
                can_run = all(backend.can_run(array) for backend, array in _with_backends((args, kwargs)))
                if not (self._measures and can_run and len(self._choices) < _MAX_CHOICES and len(self.candidates) > 1):
                    return self._unmeasured(self._preferred(args, kwargs))
                self._is_trying = True
                try:
                    with isolated():
                        choice = self._try_all(args, kwargs)
                finally:
                    self._is_trying = False
                if choice is None:  # The reference refuses these arguments, and will now say so to the caller.
                    return self._unmeasured(self.candidates[0])
                was_short_of_memory = any("MemoryError" in reason for reason in choice.rejected.values())
                if self._store is not None and choice.times_ns and not was_short_of_memory:
                    choice = self._store.write(self._lasting_key(key, args, kwargs), choice, self._names())
            if choice.times_ns:
                self._refuted = tuple({*self._refuted, *choice.rejected})
            self._choices[key] = self._candidate(choice.name).function, choice
            return self._choices[key]

    def _try_all(self, args: _Arguments, kwargs: Mapping[str, Any]) -> Choice | None:
        try:
            trial = Trial(args, kwargs)
        except Exception as error:
            reason = f"not tried, because the arguments cannot be copied: {error}"
            preferred = self._preferred(args, kwargs).name
            return Choice(preferred, {}, {name: reason for name in self._names() if name != preferred})
        device, expected = _device_of(args, kwargs), None
        passed, rejected = dict[str, Callable[..., Any]](), dict[str, str]()
        for each in self.candidates:
            try:
                outcome = trial.outcome(each.function)
                expected = expected or outcome
                difference = expected.difference(outcome, *self._tolerances)
            except Exception as error:
                # Only a function that is meant for another device hands on the role of the reference.
                if expected is None and each.preferred_device in ("", device):
                    return None
                rejected[each.name] = f"it raised {type(error).__name__}: {error}"[:500]
                continue
            if difference:
                rejected[each.name] = difference
                warnings.warn(Disagreement(f"{each.name} is not used for {self.name}: {difference}"), stacklevel=4)
            else:
                passed[each.name] = each.function
        if not passed:
            return None
        try:
            times = trial.times(passed, self._budget_s)
        except Exception as error:  # Such as no memory for more copies. The call itself may well succeed.
            first, *others = passed
            return Choice(first, {}, rejected | dict.fromkeys(others, f"not timed: {type(error).__name__}: {error}"))
        return Choice(min(times, key=times.__getitem__), times, rejected)

    def _key_of(self, args: _Arguments, kwargs: Mapping[str, Any]) -> Hashable:
        if self._key is not None:
            types = [(str(each.dtype), getattr(each, "requires_grad", False)) for each in arrays_in((args, kwargs))]
            return self._key(*args, **kwargs), _device_of(args, kwargs), tuple(types)
        return tuple([describe(value, 1) for value in args]), describe(kwargs) if kwargs else None

    def _lasting_key(self, key: Hashable, args: _Arguments, kwargs: Mapping[str, Any]) -> str:
        self._fingerprint = self._fingerprint or fingerprint(each.function for each in self.candidates)
        found = _with_backends((args, kwargs))
        machine = sorted({(backend.hardware(array), str(backend.module.__version__)) for backend, array in found})
        return repr((self._fingerprint, self._names(), self._tolerances, key, machine, arrays.processor()))

    def _stored(self, key: Hashable, args: _Arguments, kwargs: Mapping[str, Any]) -> Choice | None:
        if self._store is None or len(self.candidates) < 2:
            return None
        return self._store.read(self._lasting_key(key, args, kwargs), self._names())

    def _preferred(self, args: _Arguments, kwargs: Mapping[str, Any]) -> Candidate:
        return self.preferring(_device_of(args, kwargs)) or self.candidates[0]

    def _candidate(self, name: str) -> Candidate:
        return {each.name: each for each in self.candidates}[name]

    def _names(self) -> list[str]:
        return [each.name for each in self.candidates]

    @staticmethod
    def _unmeasured(candidate: Candidate) -> tuple[Callable[..., Any], Choice]:
        return candidate.function, Choice(candidate.name, {}, {})


def interface(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turn a function into an `Interface`. Use it as `@interface` or as `@interface(...)`.

    Args:
        function: The reference implementation.
        options: The keyword arguments of `Interface`.

    Example:
        from stepstats.graph import interface

        @interface(cache=False)
        def square(x):
            return x**2

        @square.implementation
        def by_multiplying(x):
            return x * x

        assert square(3) == 9
    """
    return functools.partial(Interface, **options) if function is None else Interface(function, **options)


def _with_backends(value: Any) -> list[tuple[arrays.Backend, Any]]:
    return [(backend, array) for array in arrays_in(value) if (backend := arrays.backend_of(array)) is not None]


def _device_of(args: _Arguments, kwargs: Mapping[str, Any]) -> str:
    backend, array = leading(arrays_in((args, kwargs)))
    return backend.device_type(array)


def _device_type(device: str) -> str:
    """ "GPU" for "gpu", "cuda:1" or "/device:GPU:0"."""
    words = [word for word in device.rpartition("/")[2].upper().split(":") if word != "DEVICE"]
    return "GPU" if words[0] == "CUDA" else words[0]


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _check_parameters(reference: Candidate, function: Any) -> None:
    """A function that is written in C, or takes anything at all, has none to compare."""
    try:
        signatures = [inspect.signature(each) for each in (reference.function, function)]
    except ValueError:
        return
    first, second = (
        [
            (each.kind, each.kind == each.POSITIONAL_ONLY or each.name, repr(each.default))
            for each in s.parameters.values()
        ]
        for s in signatures
    )
    takes_anything = [kind for kind, _, _ in second] == [
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    ]
    if first != second and not takes_anything:
        raise TypeError(f"{_name_of(function)}{signatures[1]} does not match {reference.name}{signatures[0]}")
