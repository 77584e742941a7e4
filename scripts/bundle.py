"""Downloads the wheels that stepstats needs into .bundle/, for scripts.gpu_session on a machine with no network.

NumPy is left out, because the frameworks there are tied to the copy that they have.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from scripts.native_build import ROOT

BUNDLE = ROOT / ".bundle"
THIS_PYTHON = "{}.{}".format(*sys.version_info)

# pip matches each platform tag exactly. These are the versions of glibc up to that of PyTorch's own wheels.
_GLIBC_MINORS = range(28, 4, -1)


class BundleError(Exception):
    pass


def folder_for(bundle: Path, python: str, machine: str) -> Path:
    return bundle / f"python{python}-{machine}"


def download(bundle: Path, python: str, machine: str) -> Path:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirements = [each for each in dependencies if not each.startswith("numpy")]
    tags = [*(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS), "manylinux2014", "manylinux1"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--python-version", python]
    command += [f"--platform={tag}_{machine}" for tag in tags]
    folder = folder_for(bundle, python, machine)
    with tempfile.TemporaryDirectory() as fresh:
        if subprocess.run([*command, "--dest", fresh, *requirements], check=False).returncode:
            raise BundleError(f"pip could not download the wheels for Python {python} on {machine}")
        shutil.rmtree(folder, ignore_errors=True)  # Two versions of one package must not meet.
        shutil.copytree(fresh, folder)
    return folder


def activate(bundle: Path, scratch: Path) -> int:
    """Puts the wheels first on the path of this process and its children, and returns how many there are.

    A wheel is a zip file, so this needs no pip and changes no environment. With no bundle it does nothing.
    """
    if not bundle.exists():
        return 0
    wheels = sorted(folder_for(bundle, THIS_PYTHON, platform.machine()).glob("*.whl"))
    if not wheels:
        remedy = f"python -m scripts.bundle --python {THIS_PYTHON} --machine {platform.machine()}"
        raise BundleError(f"{bundle} has no wheels for this Python; on a machine with a network, run `{remedy}`")
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
    for program in scratch.glob("*.data/scripts/*"):  # Such as py-spy. zipfile drops their modes.
        program.chmod(0o755)
    sys.path.insert(0, str(scratch))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(scratch), os.environ.get("PYTHONPATH"))))
    return len(wheels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=THIS_PYTHON, help="the other machine's version, such as 3.12")
    parser.add_argument("--machine", default=platform.machine(), choices=("x86_64", "aarch64"), help="its processor")
    parser.add_argument("--bundle", type=Path, default=BUNDLE, help="the folder to fill")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", options.python):
        parser.error(f"--python {options.python}: give the major and minor version, such as 3.12")
    try:
        folder = download(options.bundle, options.python, options.machine)
    except BundleError as error:
        sys.exit(str(error))
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / (1 << 20):.1f} MiB, in {folder}")


if __name__ == "__main__":
    main()
