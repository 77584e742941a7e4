"""Regenerate the descriptor set and stubs in collector/stepstats/protos, or with --check, fail if they are stale."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "stepstats/protos"
FOLDER = ROOT / "collector" / PACKAGE


def compile_protos() -> dict[str, bytes]:
    """The generated files, by name."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, PACKAGE)
        output.mkdir(parents=True)
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc"),
            f"--proto_path={PACKAGE}=protos",  # The prefix makes the stubs import each other by package.
            f"--plugin=protoc-gen-mypy={sysconfig.get_path('scripts')}/protoc-gen-mypy",
            f"--mypy_out=quiet:{scratch}",
            f"--descriptor_set_out={output}/descriptors.binpb",
            "--include_imports",
            *sorted(f"{PACKAGE}/{source.name}" for source in ROOT.glob("protos/*.proto")),
        ]
        subprocess.run(command, cwd=ROOT, check=True)
        return {file.name: file.read_bytes() for file in output.iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check

    generated = compile_protos()
    committed = [file for file in FOLDER.iterdir() if file.suffix in (".pyi", ".binpb")]
    if check:
        if generated != {file.name: file.read_bytes() for file in committed}:
            sys.exit(f"{PACKAGE} is out of date: run python -m scripts.generate_protos")
        return
    for file in committed:
        file.unlink()
    for name, contents in generated.items():
        (FOLDER / name).write_bytes(contents)


if __name__ == "__main__":
    main()
