"""Installs the wheel, the sdist and a git URL outside the checkout, and uses each as a newcomer would.

`python3 scripts/check_package.py` checks the Python that runs it. It needs git, a C compiler and a package index.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GRAPHS = ROOT / "tests/data/tensorflow"
LIBRARY = "stepstats/cuda/_native.abi3.so"
NO_COMPILER = "installed without a C compiler"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IS_OLDEST_PYTHON = PROJECT["requires-python"] == ">={}.{}".format(*sys.version_info)

# One kernel on the tests' simulated GPU. Its module is loaded by path, so that `stepstats` stays the installed one.
_GPU_JOB = """
import runpy, sys
from stepstats import StepStatsCollector

gpu = runpy.run_path(sys.argv[1])["Gpu"]()
with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
    gpu.kernel()
print(f"{len(stats.trace().steps)} step, {len(stats.trace().device_events)} kernel")
"""


def run(*command: object, cwd: Path, expect: tuple[str, ...] = (), compiler: str | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"COLUMNS": "200"} | ({"CC": compiler} if compiler else {})
    words = list(map(str, command))
    result = subprocess.run(words, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = result.stdout.decode(errors="replace")
    missing = [part for part in expect if part not in output]
    if result.returncode or missing:
        problem = f"exited with {result.returncode}" if result.returncode else f"did not print {missing}"
        sys.exit(f"{output}\n{' '.join(words)} {problem}")
    return output


@contextmanager
def stage(title: str) -> Iterator[None]:
    print(f"{title}: ", end="", flush=True)
    start = time.monotonic()
    yield
    print(f"passed in {time.monotonic() - start:.0f} s", flush=True)


def copy_checkout(source: Path) -> list[str]:
    """Makes a repository of the files as they are now, with no build products. Returns their names."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    names = [name for name in listed if (ROOT / name).is_file()]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    git = ["git", "-c", "user.name=check", "-c", "user.email=check@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Check the package"]):
        run(*git, *arguments, cwd=source)
    return names


def lowest_versions() -> list[str]:
    """Of what the package and its quick tests need. On a later Python few of those have wheels, so only protobuf's."""
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["test"]
    if not IS_OLDEST_PYTHON:
        requirements = [each for each in requirements if each.startswith("protobuf")]
    return [each.replace(">=", "==", 1) for each in requirements]


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder, with_pip=True)
        self.folder, self.python = folder, folder / "bin/python"

    def install(self, *requirements: object, compiler: str | None = None) -> None:
        run(self.python, "-m", "pip", "uninstall", "--yes", "stepstats", cwd=self.folder)
        run(self.python, "-m", "pip", "install", *requirements, cwd=self.folder, compiler=compiler)

    def use(self, *, has_library: bool = True) -> None:
        """Each command here reads some file of the package that is not an imported module."""
        work, stepstats = Path(tempfile.mkdtemp(dir=self.folder)), self.folder / "bin/stepstats"
        demo = run(stepstats, "demo", "--steps=20", "-o", "demo", cwd=work, expect=("Loss fell", "Step time"))
        if (NO_COMPILER in demo) == has_library:
            sys.exit(f"{demo}\nthe demo is wrong about the C library")
        run(stepstats, "report", "demo", "-o", "demo.html", cwd=work)
        run(stepstats, "optimize", GRAPHS / "foldable/graph.pb", "--keep=out", "--strict", "-o", "less.pb", cwd=work)
        run(stepstats, "partition", GRAPHS / "multi_device/graph.pb", "--fetch=net/total", "-o", "parts", cwd=work)
        for name in ("demo.html", "less.pb", "parts/partitions.json"):
            if not (work / name).stat().st_size:
                sys.exit(f"{name} is empty")

        (work / "idle.py").touch()
        run(stepstats, "run", "idle.py", cwd=work, expect=("no training step",))
        expected = ("1 step, 1 kernel",) if has_library else ("1 step, 0 kernel", NO_COMPILER)
        run(self.python, "-c", _GPU_JOB, ROOT / "tests/standins/gpu.py", cwd=work, expect=expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="leave out the quick tests")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        source, built = folder / "source", folder / "built"
        with stage("The sdist, and from it a wheel with every file of the package"):
            names = copy_checkout(source)
            newest = Environment(folder / "newest")
            newest.install("build")
            run(newest.python, "-m", "build", "--outdir", built, source, cwd=folder)
            [wheel], [sdist] = built.glob("*.whl"), built.glob("*.tar.gz")
            with zipfile.ZipFile(wheel) as archive:
                packed = {name for name in archive.namelist() if ".dist-info/" not in name}
            sources = {name.removeprefix("collector/") for name in names if name.startswith("collector/")}
            if difference := packed ^ {LIBRARY, *sources}:
                sys.exit(f"the wheel and the checkout differ in {sorted(difference)}")

        with stage("The git URL, with the newest dependencies"):
            newest.install(f"git+{source.as_uri()}")
            newest.use()
        with stage("The sdist, with no C compiler"):
            newest.install(sdist, compiler="/no/such/compiler")
            newest.use(has_library=False)
        with stage("The wheel, with the lowest dependencies"):
            lowest = Environment(folder / "lowest")
            lowest.install(wheel, *lowest_versions())
            lowest.use()
        if not options.no_tests:
            tested = lowest if IS_OLDEST_PYTHON else newest
            with stage(f"The quick tests, with the {tested.folder.name} dependencies"):
                tested.install(f"{wheel}[test]")
                run(tested.python, "-m", "pytest", "-q", cwd=source)


if __name__ == "__main__":
    main()
