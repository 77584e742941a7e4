"""The private names of PyTorch's modules, tensors and compiler. The other torch_private_*.py files have the rest.

Importing one of these files does not import PyTorch. Each class serves one feature, and looks its names up when
it is made. If a release lacks one, that raises one of MISSING, and the caller turns the feature off.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

MISSING = (AttributeError, ImportError)

# The children through which PyTorch's wrappers hold a model.
WRAPPED_CHILDREN = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})

_Function = TypeVar("_Function", bound=Callable[..., Any])


def imported_torch() -> Any | None:
    """PyTorch, if the program has imported it, and that import has finished."""
    return imported("torch")


def imported(name: str) -> Any | None:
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
        backends = getattr(imported("torch._dynamo.eval_frame"), "cached_backends", {})
        return any(backend is not None for backend in list(backends.values()))

    @staticmethod
    def compiled_module_class() -> type | None:
        return getattr(imported("torch._dynamo.eval_frame"), "OptimizedModule", None)


SAVING_MODULE = "torch.serialization"
# What torch.save() calls to open the file, to write it and to close it.
SAVING_CALLS = "_open_zipfile_writer_file.__init__", "_save", "_open_zipfile_writer_file.__exit__", "_legacy_save"
SHARDED_SAVING_MODULE = "torch.distributed.checkpoint.logger"
COMPILER_CALLBACKS_MODULE = "torch._dynamo.callback"


def sharded_saving_logger() -> logging.Logger:
    logger: logging.Logger = sys.modules[SHARDED_SAVING_MODULE]._dcp_logger
    return logger


def compiler_callbacks() -> tuple[type, str, str]:
    """A class, and its methods that are called at the start and at the end of each compilation."""
    return sys.modules[COMPILER_CALLBACKS_MODULE].CompilationCallbackHandler, "run_start_callbacks", "run_end_callbacks"


def without_grad_mode(function: Any) -> Any:
    """The function inside a decorator such as `@torch.no_grad()`, or else the function itself."""
    is_decorated = function.__code__.co_name == "decorate_context"
    return getattr(function, "__wrapped__", function) if is_decorated else function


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


class Tensors:
    """Facts about tensors and autograd's nodes. None of these runs an op, or keeps a tensor alive."""

    def __init__(self) -> None:
        c = sys.modules["torch"]._C
        # While it exists, no other tensor gets the same identity.
        self.weak_reference: Callable[[Any], Any] = c._WeakTensorRef
        # The owner and name of the function behind swap_tensors(), which refuses a tensor that has a weak reference.
        # Unlike one of Python's, ours is not looked for until this is called.
        self.swap: tuple[object, str] = c, "_swap_tensor_impl"
        getattr(*self.swap)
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
        module = imported("torch._inductor.output_code")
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
