"""The private names through which we take marks and observe ops. See also torch_private.py."""

import ctypes
import gc
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from stepstats.torch_private import ModuleCalls, imported


class Marking:
    """For marks: the function that is Module.__call__, and a way to hear when an autograd node runs."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._c = c = torch._C
        self.module_call: FunctionType = torch.nn.Module._wrapped_call_impl
        self.inner_call_code: CodeType = torch.nn.Module._call_impl.__code__
        code = vars(self.module_call).setdefault("_stepstats_original", self.module_call.__code__)
        if set(code.co_names) != {ModuleCalls.attribute, ModuleCalls.plain_call} or code.co_freevars:
            raise AttributeError("Module.__call__ does more than we know of")
        self.module_call_code: CodeType = code
        self.next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
        self.current_node: Callable[[], Any] = c._current_autograd_node
        self.after_backward: Callable[[Callable[[], None]], None] = (
            torch.autograd.Variable._execution_engine.queue_callback
        )
        self.accumulator: type = c._functions.AccumulateGrad
        self.without_overrides: Callable[[], AbstractContextManager[object]] = c.DisableTorchFunction
        checkpoint = importlib.import_module("torch.utils.checkpoint")
        self.checkpoint_node: type = checkpoint.CheckpointFunction._backward_cls
        # The contexts around the forward of a checkpoint that is not reentrant, and around its repeat.
        self.checkpoint_context: type = checkpoint._checkpoint_hook
        self.recompute_context: type = checkpoint._recomputation_hook

    def hook_carrier(self, hooks: dict[int, Callable[[Any], None]]) -> Any:
        """`node._register_hook_dict(carrier)` adds the hooks in a tenth of the time of `register_prehook`."""
        with self.without_overrides(), self._c._DisableTorchDispatch(), self._c._DisableFuncTorch():
            carrier = sys.modules["torch"].empty(0, device="cpu")
            carrier._backward_hooks = hooks
        return carrier

    def is_tracing(self) -> bool:
        """Whether ops are only being simulated or recorded, as by a compiler."""
        keys = self._c._TorchDispatchModeKey
        return any(self._c._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))

    @staticmethod
    def is_autograd_compiled() -> bool:
        """Compiled autograd would trace a hook into its graph."""
        return bool(getattr(imported("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


class Compiler:
    """The moments at which torch.compile takes over."""

    switch = "_maybe_set_eval_frame"  # One frame calls it on the way into compiled code, and again on the way out.

    @staticmethod
    def frames() -> Any | None:
        """The module that has `switch`, once the compiler has been imported."""
        return imported("torch._dynamo.eval_frame")

    @classmethod
    def is_entry(cls, frame: FrameType) -> bool:
        """Whether this frame runs compiled code, or has switched compilation off inside it."""
        return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and cls.switch in frame.f_code.co_names

    @staticmethod
    def callbacks() -> tuple[list[Any], list[Any]] | None:
        """The functions that are called before each compilation, and those after it."""
        handler = getattr(imported("torch._dynamo.callback"), "callback_handler", None)
        return None if handler is None else (handler.start_callbacks, handler.end_callbacks)

    @staticmethod
    def is_only_capturing(callback_arguments: tuple[Any, ...]) -> bool:
        return any(each.callback_trigger.name == "CUDAGRAPH_RECORDING" for each in callback_arguments)


class RecordFunction:
    """PyTorch's own observer of ops. This entry to it is the only one that leaves Kineto, and so CUPTI, alone."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._autograd, self._profiler = torch._C._autograd, torch._C._profiler
        self._enable, self.disable = self._autograd._enable_profiler_legacy, self._autograd._disable_profiler_legacy
        self.switch: Callable[[bool], None] = self._autograd._enable_record_function
        self.clear_callbacks: Callable[[], None] = self._autograd._clear_callbacks
        self.graph_task: Callable[[], int] = torch._C._current_graph_task_id  # It is -1 outside backward.
        self.event_class: Any = self._autograd.ProfilerEvent
        self._end_range = torch.ops.profiler._record_function_exit._RecordFunction
        try:
            library = ctypes.CDLL(str(next(Path(str(torch.__file__)).with_name("lib").glob("libc10.*"))))
            self.log_level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")  # Of the messages from C++.
        except (OSError, StopIteration, ValueError) as error:
            raise AttributeError("the level of its C++ log cannot be set") from error

    def enable(self) -> None:
        """With shapes and memory. Stacks would take the GIL for each event, which is ten times as slow."""
        profiler = self._profiler
        options = True, True, False, False, False
        self._enable(profiler.ProfilerConfig(profiler.ProfilerState.CPU, *options, profiler._ExperimentalConfig()))

    def is_enabled(self) -> bool:
        """In this thread."""
        return bool(self._autograd._profiler_type() == self._profiler.ActiveProfilerType.LEGACY)

    def would_profile_others(self) -> bool:
        """With this observer on, each RPC asks its callee to profile itself."""
        is_set = getattr(imported("torch.distributed.rpc.api"), "_is_current_rpc_agent_set", bool)
        return bool(is_set())

    def end_open_ranges(self) -> None:
        """A `record_function` that begins under one profiler and ends under another corrupts the second one."""
        kind = self._torch.autograd.profiler.record_function
        with self._torch._C.DisableTorchFunction(), self._torch._C._DisableTorchDispatch():
            for each in gc.get_referrers(kind):
                if type(each) is kind and getattr(each, "record", None) is not None:
                    self._end_range(each.record)  # Its own end, later, then does nothing.

    def is_composite(self, name: str) -> bool | None:
        """Whether the op is only a recipe of other ops, as `linear` is. None if the dispatcher has no such op."""
        namespace, _, short = name.partition("::")
        try:
            schemas = self._torch._C._jit_get_schemas_for_operator(name) if namespace and short.isidentifier() else []
        except RuntimeError:
            return None
        has_kernel, found = self._torch._C._dispatch_has_kernel_for_dispatch_key, []
        for schema in schemas:
            full = f"{name}.{schema.overload_name}" if schema.overload_name else name
            if self._torch._C._dispatch_has_kernel(full) and not any(each.is_out for each in schema.arguments):
                found.append(has_kernel(full, "CompositeImplicitAutograd") and not has_kernel(full, "CPU"))
        return all(found) if found else False if schemas else None


def profiler_entries() -> list[tuple[object, str]]:
    """The owner and the name of each function through which a program starts a profiler."""
    autograd = sys.modules["torch"].autograd
    owners = autograd, autograd.profiler, importlib.import_module("torch.autograd.profiler_legacy")
    names = "_enable_profiler", "_enable_profiler_legacy"
    return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def is_profiling() -> bool:
    autograd = sys.modules["torch"].autograd
    return bool(autograd._profiler_enabled() or getattr(autograd.profiler, "_is_profiler_enabled", False))
