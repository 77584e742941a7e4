"""Every private name of PyTorch's that stepstats uses. Importing this module does not import PyTorch.

Each class serves one feature, and looks its names up when it is made. If a release lacks one, that raises
one of MISSING, and the caller turns the feature off.
"""

import ctypes
import functools
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from stepstats.patching import Patch

MISSING = (AttributeError, ImportError)

# The children through which PyTorch's wrappers hold a model.
WRAPPED_CHILDREN = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})

_Function = TypeVar("_Function", bound=Callable[..., Any])


def imported_torch() -> Any | None:
    """PyTorch, if the program has imported it, and that import has finished."""
    return _imported("torch")


def _imported(name: str) -> Any | None:
    module = sys.modules.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


def compiled_as(substitute: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """A decorator. Where torch.compile traces a call to the function, it traces `substitute` instead."""

    def decorate(function: _Function) -> _Function:
        function._torchdynamo_inline = substitute  # type: ignore[attr-defined]
        return function

    return decorate


class Dynamo:
    """Keeps torch.compile away from our own functions, which run in the middle of the program's."""

    def __init__(self) -> None:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        # Takes None to switch compilation off in this thread, and returns what to switch it on again with.
        self.switch: Callable[[object], object] = frames.set_eval_frame
        self._skip: Callable[[CodeType], None]
        if hasattr(frames, "skip_code"):
            self._skip = frames.skip_code
        else:
            strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
            set_strategy = frames.set_code_exec_strategy
            self._skip = lambda code: set_strategy(code, strategy)

    def never_compile(self, *functions: Callable[..., Any]) -> None:
        """The functions that these call are still compiled."""
        for function in functions:
            self._skip(function.__code__)

    @staticmethod
    def is_in_use() -> bool:
        """Whether torch.compile has been applied to anything."""
        backends = getattr(_imported("torch._dynamo.eval_frame"), "cached_backends", {})
        return any(backend is not None for backend in list(backends.values()))

    @staticmethod
    def compiled_module_class() -> type | None:
        return getattr(_imported("torch._dynamo.eval_frame"), "OptimizedModule", None)


def compile_ns() -> int:
    """All the time that torch.compile has taken in this process."""
    spent = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", None)
    return int(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) if spent else 0


class ModuleCalls:
    """Module.__call__ goes through this attribute if it is set.

    Unlike a hook, a method of that name is not pickled or copied with the model, and torch.compile does not see it.
    """

    attribute = "_compiled_call_impl"
    plain_call = "_call_impl"  # What it goes to otherwise.

    def __init__(self) -> None:
        self._base = sys.modules["torch"].nn.Module
        self.code: CodeType = self._base._call_impl.__code__
        getattr(self._base, self.attribute)

    def is_traced_through(self, module: Any) -> bool:
        """torch.compile goes straight to forward(), unless the module has hooks or a __call__ of its own."""
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        return any(hooks) or type(module).__call__ is not self._base.__call__ or "forward" in vars(module)


def backward_function() -> tuple[object, str]:
    """The owner and name of the function behind both backward() and autograd.grad()."""
    return sys.modules["torch"].autograd, "_engine_run_backward"


def loader_iterator_class() -> type:
    found: type = importlib.import_module("torch.utils.data.dataloader")._BaseDataLoaderIter
    return found


def workers_of(loader_iterator: Any) -> int | None:
    return getattr(loader_iterator, "_num_workers", None)


def loader_options(loader_iterator: Any) -> dict[str, bool]:
    return {name: bool(getattr(loader_iterator, f"_{name}", False)) for name in ("persistent_workers", "pin_memory")}


def optimizer_call(frame: FrameType) -> tuple[Any, bool]:
    """From the frame that opens "Optimizer.step#...": the optimizer, and whether it was given a closure."""
    values = frame.f_locals
    arguments = (*values.get("args", ())[1:], *values.get("kwargs", {}).values())
    return values.get("self"), any(map(callable, arguments))


def any_optimizer_exists() -> bool:
    """The first instance of an optimizer marks its class's step()."""
    classes = [sys.modules["torch"].optim.Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    return any(getattr(each.step, "hooked", False) for each in classes)


class Accelerator:
    """torch.cuda, which also serves ROCm, or torch.xpu. The public functions take several times as long as these."""

    _MAX_DEVICES = 128  # PyTorch keeps a device's index in a signed byte.
    _LARGEST_POOLED_STREAM_ID = 1 << 16  # The id of a stream that another library made is its address.

    def __init__(self, kind: str) -> None:
        self._torch, self._kind = sys.modules["torch"], kind
        self.module = getattr(self._torch, kind)
        self.is_nvidia = kind == "cuda" and not self._torch.version.hip
        self.stream_handle: Any = self._private("getCurrentRawStream")  # Takes a device.
        # bool() is False. A release that cannot tell cannot capture either.
        self.is_capturing: Callable[[], bool] = self._private("isCurrentStreamCapturing") or bool
        self._statistics = self._private("memoryStats")
        self.has_events = self.stream_handle is not None

    @classmethod
    def find(cls) -> "Accelerator | None":
        """The one that the program has initialised."""
        if torch := imported_torch():
            for kind in ("cuda", "xpu"):
                if hasattr(torch, kind) and getattr(torch, kind).is_initialized():
                    return cls(kind)
        return None

    @functools.cached_property
    def devices(self) -> range:
        """Those that the allocator serves. It refuses any other."""
        for device in range(1, self._MAX_DEVICES):
            try:
                self.memory(device)
            except (RuntimeError, LookupError):
                return range(device)
        return range(self._MAX_DEVICES)

    def memory(self, device: int) -> tuple[int, int]:
        """The bytes in use, and the most since the program last reset that. It creates no context."""
        if self._statistics is None:
            raise RuntimeError("its allocator has no figures")
        allocated = self._statistics(device)["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]

    def observe_stream_switches(self, by_thread: dict[int, set[tuple[int, int, int]]]) -> Patch | None:
        """Adds the ids of each stream that becomes current, unless another library could destroy that stream."""
        if (original := self._private("setStream")) is None:
            return None

        def plain(stream_id: int, device_index: int, device_type: int) -> None:
            original(stream_id=stream_id, device_index=device_index, device_type=device_type)

        @compiled_as(plain)
        def observed(stream_id: int, device_index: int, device_type: int) -> None:
            original(stream_id=stream_id, device_index=device_index, device_type=device_type)
            if 0 <= stream_id < self._LARGEST_POOLED_STREAM_ID:
                by_thread.setdefault(threading.get_ident(), set()).add((stream_id, device_index, device_type))

        try:
            Dynamo().never_compile(observed)
        except MISSING:
            return None
        return Patch(self._torch._C, f"_{self._kind}_setStream", observed)

    def stream_with_ids(self, stream_id: int, device_index: int, device_type: int) -> tuple[int, Any]:
        """Its handle, and PyTorch's object."""
        stream = self.module.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
        return (stream.cuda_stream if self._kind == "cuda" else stream.sycl_queue), stream

    def _private(self, name: str) -> Any:
        return getattr(self._torch._C, f"_{self._kind}_{name}", None)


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
        return bool(getattr(_imported("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


class Compiler:
    """The moments at which torch.compile takes over."""

    switch = "_maybe_set_eval_frame"  # One frame calls it on the way into compiled code, and again on the way out.

    @staticmethod
    def frames() -> Any | None:
        """The module that has `switch`, once the compiler has been imported."""
        return _imported("torch._dynamo.eval_frame")

    @classmethod
    def is_entry(cls, frame: FrameType) -> bool:
        """Whether this frame runs compiled code, or has switched compilation off inside it."""
        return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and cls.switch in frame.f_code.co_names

    @staticmethod
    def callbacks() -> tuple[list[Any], list[Any]] | None:
        """The functions that are called before each compilation, and those after it."""
        handler = getattr(_imported("torch._dynamo.callback"), "callback_handler", None)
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
        is_set = getattr(_imported("torch.distributed.rpc.api"), "_is_current_rpc_agent_set", bool)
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


class Tensors:
    """Facts about tensors and autograd's nodes. None of these runs an op, or keeps a tensor alive."""

    def __init__(self) -> None:
        c = sys.modules["torch"]._C
        # While it exists, no other tensor gets the same identity. A Python weak reference would break swap_tensors().
        self.weak_reference: Callable[[Any], Any] = c._WeakTensorRef
        self.storage_identity: Callable[[Any], int] = c._storage_address
        self._no_dispatch = c._disabled_torch_dispatch_impl
        self._saved_names: dict[type, list[str]] = {}

    def is_wrapper(self, tensor_class: Any) -> bool:
        return tensor_class.__torch_dispatch__ is not self._no_dispatch

    def saved_by(self, node: Any) -> Iterator[tuple[Any, bool]]:
        """What it keeps for backward, as it is kept, and whether that may be a result of its own op."""
        if (names := self._saved_names.get(type(node))) is None:
            names = self._saved_names[type(node)] = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
        for name in names:
            saved = getattr(node, name)
            may_be_result = name.startswith(("_raw_saved_result", "_raw_saved_out", "_raw_saved_tensors"))
            for each in saved if type(saved) is tuple else (saved,):
                yield getattr(each, "data", None), may_be_result

    @staticmethod
    def results_of(node: Any) -> list[tuple[Any, Any]]:
        """The dtype and the shape of each result of its forward op."""
        return [(each.dtype, None if each.is_nested_tensor else tuple(each.shape)) for each in node._input_metadata]

    @staticmethod
    def identity(tensor: Any) -> int:
        """Of the tensor in C++, which outlasts any one Python object for it."""
        address: int = tensor._cdata
        return address

    @staticmethod
    def base(tensor: Any) -> Any:
        """What it is a view of, or else itself."""
        return tensor if (base := tensor._base) is None else base

    @staticmethod
    def local_part(tensor: Any) -> Any:
        """What a DTensor holds on this rank, or else the tensor itself."""
        return getattr(tensor, "_local_tensor", tensor)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


# Ops of PyTorch's own that only pass a tensor on.
PASSING_OPS = frozenset({"aten::detach", "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"})
COLLECTIVE_NAMESPACES = ("c10d.", "_c10d_functional.", "c10d_functional.", "_dtensor.")
# The observer's events around Python code that takes over an op, such as a DTensor's.
PYTHON_DISPATCH_EVENTS = frozenset({"PythonSubclass", "PythonDispatchMode"})


class Inductor:
    """For the graphs that torch.compile's default backend has compiled."""

    def __init__(self) -> None:
        self._code_cache = importlib.import_module("torch._inductor.codecache").PyCodeCache

    @staticmethod
    def graph_class() -> type | None:
        """Calling an instance, with a list of inputs, runs the graph. None until Inductor has been loaded."""
        module = _imported("torch._inductor.output_code")
        return None if module is None else module.CompiledFxGraph

    @staticmethod
    def is_backward(graph: Any) -> bool:
        return bool(graph.fx_kwargs.get("is_backward"))

    @staticmethod
    def is_inference(graph: Any) -> bool:
        return bool(graph.fx_kwargs.get("is_inference"))

    @staticmethod
    def is_update(graph: Any) -> bool:
        """Whether it changes its inputs and needs no gradient, as an optimizer does."""
        return bool(graph.fx_kwargs.get("is_inference") and graph.mutated_inputs)

    @staticmethod
    def may_capture(graph: Any) -> bool:
        return graph.cudagraph_info is not None

    @staticmethod
    def running_node_number() -> int | None:
        """The sequence number of the autograd node whose backward is running."""
        node = sys.modules["torch"]._C._current_autograd_node()
        return None if node is None else int(node._sequence_nr())

    @classmethod
    def new_node_number(cls, graph: Any) -> int | None:
        """That of the node for the forward graph that is running. None if there is none, or if backward recomputes."""
        if cls.is_inference(graph) or cls.running_node_number() is not None:
            return None
        return int(sys.modules["torch"].autograd._get_sequence_nr()) - 1

    def generated_modules(self, graph: Any) -> list[ModuleType]:
        return [module for module in self._code_cache.modules if getattr(module, "key", None) == graph.cache_key]

    @staticmethod
    def module_stacks(graph_module: Any) -> dict[str, str]:
        """For each node of a graph that Dynamo traced, the expression for its innermost module, or ""."""
        return {
            node.name: next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
            for node in graph_module.graph.nodes
            if "example_value" in node.meta and node.op != "placeholder"
        }


class Profiler:
    """torch.profiler, which calls the first of these names when it takes CUPTI, and the second when it stops."""

    prepare, disable = "_prepare_profiler", "_disable_profiler"

    @staticmethod
    def backend() -> ModuleType | None:
        return sys.modules.get("torch.autograd.profiler") if imported_torch() else None

    @staticmethod
    def monitor() -> ModuleType | None:
        """From 2.13 on, another backend. It has CUPTI from its CuptiMonitor's start() to its stop()."""
        try:
            return importlib.import_module("torch.profiler._cupti_monitor")
        except MISSING:
            return None

    @staticmethod
    def is_running(backend: Any) -> bool:
        # One that has been prepared and not yet enabled leaves no sign of it but its own object.
        return backend._is_profiler_enabled or any(
            type(profile) is backend.profile and profile.entered and profile.kineto_results is None
            for profile in gc.get_referrers(backend.profile)
        )
