"""Rules about the repository that nothing else would catch."""

import ast
import pickle
import re

import pytest

from collector.protos import RunMetadata
from tests.helpers import DATA, ROOT, run_code

# Each package may import only the ones before it.
LAYERS = [
    "protos",
    "trace",
    "formats",
    "analysis",
    "graph",
    "cuda",
    "frameworks",
    "record",
    "integrations",
    "ui",
    "live",
    "cli",
]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def marks_of(page):
    return [pytest.mark.extras] if re.search(r"^import (torch|jax)$", page.read_text(), re.MULTILINE) else []


def test_imports_point_one_way():
    packages = {path.parent.name for path in ROOT.glob("collector/*/__init__.py")}
    assert packages == set(LAYERS)
    for level, package in enumerate(LAYERS):
        for source in (ROOT / "collector" / package).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            imported = {module.split(".")[1] for module in modules if module.startswith("collector.")}
            assert not imported & set(LAYERS[level + 1 :]), source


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
        assert not private or source.name == "torch_private.py", (source, private)


@pytest.mark.parametrize("page", [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES])
def test_the_python_in_the_manual_runs(tmp_path, page):
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    run_code(f"import os; os.chdir({str(tmp_path)!r})\n" + "\n".join(snippets))
