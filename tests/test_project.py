"""Rules about the repository that nothing else would catch."""

import ast
import graphlib
import pickle
import re

import pytest

import stepstats
from stepstats.protos import RunMetadata
from tests.support.helpers import DATA, ROOT

# Each package may import only the ones before it.
LAYERS = [
    "protos",
    "trace",
    "formats",
    "analysis",
    "exports",
    "graph",
    "cuda",
    "frameworks",
    "record",
    "integrations",
    "ui",
    "live",
    "doctor",
    "cli",
]
RECORDING = ["cuda", "frameworks", "record"]  # What runs inside the job has no use for the graph tools.


def imported_packages(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{source} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith("stepstats."):
                    # A name that the top level exports counts as an import of the package that it comes from.
                    first = name.split(".")[1]
                    yield stepstats._MODULES.get(first, first).split(".")[0]


def test_imports_point_one_way():
    packages = {path.parent.name for path in ROOT.glob("collector/stepstats/*/__init__.py")}
    assert packages == set(LAYERS)
    for level, package in enumerate(LAYERS):
        forbidden = {*LAYERS[level + 1 :], *(["graph"] if package in RECORDING else [])}
        for source in (ROOT / "collector/stepstats" / package).rglob("*.py"):
            assert not set(imported_packages(source)) & forbidden, source
    for source in set(ROOT.glob("collector/stepstats/*.py")) - set(ROOT.glob("collector/stepstats/__*.py")):
        assert not set(imported_packages(source)) & set(LAYERS), source


def import_graph(source_root):
    """For each module, the modules that it imports, also inside functions and for type checking."""
    files = {
        ".".join(file.relative_to(source_root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in source_root.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        imported = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                imported.update(name if name in files else node.module for name in submodules)
        graph[module] = (imported & files.keys()) - {module}
    return graph


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph(ROOT / "collector")
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the modules of the circle.


def test_a_circle_through_a_function_is_found(tmp_path):
    (tmp_path / "first.py").write_text("import second")
    (tmp_path / "second.py").write_text("def later():\n    from first import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()


def test_the_recorder_and_the_frameworks_do_not_know_cupti():
    for package in ("record", "frameworks", "integrations"):
        for source in (ROOT / "collector/stepstats" / package).rglob("*.py"):
            assert "cupti" not in source.read_text().lower(), source


def test_kernel_tracing_is_reached_only_through_the_device_monitor():
    """The rest of `cuda` is about the driver, memory pools and tasks, and is open to every package."""
    open_to_all = {f"stepstats.cuda.{name}" for name in ("driver", "options", "pools", "tasks", "torch_gpu")}
    users = {
        module
        for module, imported in import_graph(ROOT / "collector").items()
        if not module.startswith(("stepstats.cuda", "stepstats.doctor"))
        and any(name.startswith("stepstats.cuda") for name in imported - open_to_all)
    }
    assert users == {"stepstats.record.gpu"}


def test_the_cuda_folder_holds_no_python():
    """It would shadow NVIDIA's `cuda` package, and break CuPy, for anyone who runs from the checkout."""
    assert [path.suffix for path in (ROOT / "cuda").rglob("*")] == [".c"]


def test_messages_know_every_field_that_tensorflow_wrote_and_pickle():
    for path in DATA.glob("tensorflow/*/run_metadata_0.pb"):
        message = RunMetadata.FromString(path.read_bytes())
        message.DiscardUnknownFields()
        assert message.ByteSize() == path.stat().st_size
        assert pickle.loads(pickle.dumps(message)) == message


def test_private_names_of_pytorch_stay_in_one_module():
    for source in (ROOT / "collector").rglob("*.py"):
        private = re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*", source.read_text())
        assert not private or source.name.startswith("torch_private"), (source, private)
