"""Whole files, plain or gzipped, with every failure as one line that names the file."""

import gzip
import io
import zlib
from pathlib import Path

from collector.errors import InputError

MAX_BYTES = (1 << 31) - 1  # Protobuf's own limit.
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
# Real profiles shrink up to about 50 times, and a run of one byte 1,000 times.
_MAX_GZIP_RATIO = 300
_ALWAYS_UNPACKED_BYTES = 64 << 20


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """The contents, unpacked if they are gzipped, whatever the name says. A pipe works too."""
    try:
        if path.stat().st_size > limit:
            raise _too_large(path, limit)
        with path.open("rb") as file:
            contents = file.read() if path.is_file() else _read_up_to(file, limit)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if contents.startswith(_GZIP_MAGIC):
        contents = _unpack(contents, path, limit)
    if len(contents) > limit:
        raise _too_large(path, limit)
    if not contents:
        raise InputError(f"{path}: the file is empty")
    return contents


def read_head(path: Path, size: int) -> bytes:
    """The first bytes that read_bytes() would give, to tell formats apart. None of a damaged gzip file."""
    try:
        with path.open("rb") as file:
            if not file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
                return file.read(size)
            return gzip.GzipFile(fileobj=file).read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return b""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def write_bytes(path: Path, contents: bytes) -> None:
    """Makes the folders above it, and gzips the contents if the name ends in .gz."""
    if path.suffix.lower() == ".gz":
        contents = gzip.compress(contents, compresslevel=6, mtime=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def format_suffix(path: Path) -> str:
    """In lower case, and from before any .gz: ".pbtxt" for "graph.PBTXT.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unpack(packed: bytes, path: Path, limit: int) -> bytes:
    plausible = max(_ALWAYS_UNPACKED_BYTES, _MAX_GZIP_RATIO * len(packed))
    try:
        contents = _read_up_to(gzip.GzipFile(fileobj=io.BytesIO(packed)), min(limit, plausible))
    except EOFError as error:
        raise InputError(f"{path}: the gzip file is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged: {error}") from error
    if plausible < min(len(contents), limit):
        raise InputError(f"{path}: unpacks to over {_MAX_GZIP_RATIO} times its size; if it is sound, gunzip it first")
    return contents


def _read_up_to(file: io.BufferedIOBase, limit: int) -> bytes:
    """Everything, or else a little more than the limit. BytesIO hands over its buffer without a copy."""
    buffer = io.BytesIO()
    while buffer.tell() <= limit and (chunk := file.read(_CHUNK_BYTES)):
        buffer.write(chunk)
    return buffer.getvalue()


def _too_large(path: Path, limit: int) -> InputError:
    return InputError(f"{path}: larger than {limit / (1 << 30):.3g} GiB, the limit for this kind of file")
