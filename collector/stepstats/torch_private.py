"""Every private name of PyTorch's that stepstats uses. Importing this module does not import PyTorch.

Each class serves one feature, and looks its names up when it is made. If a release lacks one, that raises
one of MISSING, and the caller turns the feature off.
"""

import functools
import gc
import importlib
import operator
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType, ModuleType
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
    return int(spent.get("entire_frame_compile", 0)) if spent else 0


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


# Ops whose kernels call others that autocast changes, and the op through which programs reach each.
_OUTER_OPS = {
    "aten::_trilinear": "aten::bilinear",
    "aten::_euclidean_dist": "aten::cdist",
    "aten::_cdist_forward": "aten::cdist",
    "aten::affine_grid_generator": "aten::affine_grid_generator",
    "aten::_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention": "aten::_native_multi_head_attention",
    "aten::linalg_matrix_exp": "aten::linalg_matrix_exp",
    "aten::linalg_pinv.atol_rtol_tensor": "aten::pinverse",
}


class _Parts(threading.local):
    excluded: Any = None  # What is switched off for the parts of the composite op that is running.


class Dispatch:
    """For seeing each op."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._c = c = torch._C
        self.mode_class: type = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
        self.op_class: Any = torch._ops.OpOverload
        self.current_node: Callable[[], Any] = c._current_autograd_node
        self.next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
        self.backward_code: CodeType = torch.autograd.graph._engine_run_backward.__code__
        buffer_sync = getattr(torch.nn.parallel.DistributedDataParallel, "_sync_buffers", None)
        self.buffer_sync_code: CodeType | None = getattr(buffer_sync, "__code__", None)
        self.checkpoint_file: str = importlib.import_module("torch.utils.checkpoint").__file__ or ""
        self._push, self._pop = c._push_on_torch_dispatch_stack, c._pop_torch_dispatch_stack
        self._depth, self._mode_at = c._len_torch_dispatch_stack, c._get_dispatch_stack_at
        self._infrastructure_mode = c._get_dispatch_mode
        self._tracing_keys = c._TorchDispatchModeKey.FAKE, c._TorchDispatchModeKey.PROXY
        self._composite = c.DispatchKey.CompositeImplicitAutograd
        self._no_dispatch = c._disabled_torch_dispatch_impl
        keys = c.DispatchKey
        self._force_keys, self._keys_at_call = c._ForceDispatchKeyGuard, c._RestorePythonTLSSnapshot
        self._included, self._excluded = c._dispatch_tls_local_include_set, c._dispatch_tls_local_exclude_set
        self._has_kernel, self._key_set = c._dispatch_has_kernel_for_dispatch_key, c.DispatchKeySet
        self._lazy_views = keys.Conjugate, keys.Negative, keys.ZeroTensor
        self._versioning, self._autocasts = keys.ADInplaceOrView, (keys.AutocastCPU, keys.AutocastCUDA)
        self._parts = _Parts()
        # Before this, a mode made compiled code run eagerly or compile again.
        self.suits_compiled_code = hasattr(c._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")

    def put_at_bottom(self, mode: object) -> None:
        """The program's own modes come off the top, whenever they began."""
        others = self._take_all()
        for each in (mode, *others):
            self._push(each)

    def withdraw(self, mode: object) -> bool:
        """False if this thread does not have it."""
        modes = self._take_all()
        for each in modes:
            if each is not mode:
                self._push(each)
        return any(each is mode for each in modes)

    def _take_all(self) -> list[object]:
        count = sum(not hasattr(self._mode_at(index), "_mode_key") for index in range(self._depth()))
        return [self._pop(None) for _ in range(count)][::-1]

    def is_tracing(self) -> bool:
        """Whether ops are only being simulated or recorded, as by a compiler."""
        if not self._depth():
            return False
        return any(self._infrastructure_mode(key) is not None for key in self._tracing_keys)

    def surroundings_of(self, op: Any) -> Callable[[], AbstractContextManager[object]]:
        """A mode runs with all that came before it switched off. The op's own calls to other ops need some of that.

        They must still see conjugation, and bump versions if the op does not. They are under autocast unless
        it has dealt with the op already, or with a composite op around it, which we cannot see.
        """
        if not isinstance(op, self.op_class):
            return nullcontext

        def has_kernel(name: str, key: object) -> bool:
            try:
                return bool(self._has_kernel(name, key))
            except RuntimeError:  # Only TorchScript knows the op.
                return True

        name, needed = op.name(), list(self._lazy_views)
        if name.startswith("aten::_foreach") and not has_kernel(name, self._versioning):
            needed.append(self._versioning)
        outer = _OUTER_OPS.get(name, name)
        # A composite op comes here whole only under inference_mode, where any around it has come first.
        may_cast = op.namespace != "aten" or name in _OUTER_OPS or has_kernel(name, self._composite)
        casts = [
            key for key in self._autocasts if may_cast and not has_kernel(outer, key) and not has_kernel(name, key)
        ]
        always = functools.reduce(operator.or_, map(self._key_set, needed))

        def restore() -> AbstractContextManager[object]:
            excluded = self._excluded() - always
            if casts and (
                op.namespace != "aten" or name in _OUTER_OPS or sys.modules["torch"].is_inference_mode_enabled()
            ):
                if (excluded_at_call := self._parts.excluded) is None:
                    with self._keys_at_call():
                        excluded_at_call = self._excluded()
                for key in casts:
                    excluded = excluded if excluded_at_call.has(key) else excluded.remove(key)
            guard: AbstractContextManager[object] = self._force_keys(self._included(), excluded)
            return guard

        return restore

    def run_in_parts(self, mode: object, op: Any, args: Any, kwargs: Any) -> Any:
        """Run a composite op as it would have run anyway, but with the mode seeing what it is made of."""
        self._push(mode)
        outer, self._parts.excluded = self._parts.excluded, self._excluded()
        try:
            return op._op_dk(self._composite, *args, **kwargs)
        finally:
            self._parts.excluded = outer
            self._pop(None)

    def is_wrapper(self, tensor_class: Any) -> bool:
        return tensor_class.__torch_dispatch__ is not self._no_dispatch

    @staticmethod
    def compile_switch() -> tuple[object, str]:
        """A function that is called with something other than None on the way into compiled code."""
        return importlib.import_module("torch._dynamo.eval_frame"), "_maybe_set_eval_frame"

    @staticmethod
    def sequence_number(autograd_node: Any) -> int:
        number: int = autograd_node._sequence_nr()
        return number

    @staticmethod
    def written_arguments(op: Any) -> list[tuple[int, str]]:
        arguments = enumerate(op._schema.arguments)
        return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]

    @staticmethod
    def argument_names(op: Any) -> list[str]:
        return [argument.name for argument in op._schema.arguments]

    @staticmethod
    def identity(tensor: Any) -> int:
        """Of the tensor in C++, which outlasts any one Python object for it."""
        address: int = tensor._cdata
        return address

    @staticmethod
    def local_part(tensor: Any) -> Any:
        """What a DTensor holds on this rank, or else the tensor itself."""
        return getattr(tensor, "_local_tensor", tensor)


# Ops of PyTorch's own that only pass a tensor on.
PASSING_OPS = frozenset({"aten.detach", "_c10d_functional.wait_tensor", "_c10d_functional._wrap_tensor_autograd"})
COLLECTIVE_NAMESPACES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_dtensor"})
CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"
# Their formulas copy the sequences' lengths from the GPU, and so would wait for it.
RAGGED_ATTENTION = ("aten._flash_attention_", "aten._efficient_attention_")


def process_group(argument: Any) -> Any:
    """The group that a collective was given, by name or boxed."""
    distributed = sys.modules["torch"].distributed
    if isinstance(argument, str):
        return distributed.distributed_c10d._resolve_process_group(argument)
    return argument if isinstance(argument, distributed.ProcessGroup) else distributed.ProcessGroup.unbox(argument)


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
