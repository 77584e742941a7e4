"""Whole files, plain or gzipped, with every failure as one line that names the file."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from stepstats.errors import InputError

MAX_BYTES = (1 << 31) - 1  # Protobuf's own limit.
SQLITE_MAGIC = b"SQLite format 3\x00"
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
# Real profiles shrink up to about 50 times, and a run of one byte 1,000 times.
_MAX_GZIP_RATIO = 300
_CHUNKS_IN_A_STRETCH = 32


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """The contents, unpacked if they are gzipped, whatever the name says. A pipe works too."""
    try:
        if path.stat().st_size > limit:
            raise _too_large(path, limit)
        with path.open("rb") as file:
            contents = file.read() if path.is_file() else _joined_up_to(_chunks(file), limit)
        if contents.startswith(_GZIP_MAGIC):
            contents = _joined_up_to(_unpacked_chunks(contents, path), limit)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except MemoryError as error:
        raise out_of_memory(path) from error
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
    """Return the suffix in lower case, ignoring .gz: ".pbtxt" for "graph.PBTXT.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def out_of_memory(path: Path) -> InputError:
    return InputError(f"{path}: there is not enough memory to read it")


def _unpacked_chunks(packed: bytes, path: Path) -> Iterator[bytes]:
    """Each stretch is judged by itself, so that a bomb is refused early however large it is."""
    source, stretch_start = io.BytesIO(packed), 0
    try:
        for count, chunk in enumerate(_chunks(gzip.GzipFile(fileobj=source))):
            if count and not count % _CHUNKS_IN_A_STRETCH:
                if (source.tell() - stretch_start) * _MAX_GZIP_RATIO < _CHUNKS_IN_A_STRETCH * _CHUNK_BYTES:
                    raise InputError(
                        f"{path}: unpacks to over {_MAX_GZIP_RATIO} times its size; if it is sound, gunzip it first"
                    )
                stretch_start = source.tell()
            yield chunk
    except EOFError as error:
        raise InputError(f"{path}: the gzip file is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged: {error}") from error


def _chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def _joined_up_to(chunks: Iterator[bytes], limit: int) -> bytes:
    """Everything, or else a little more than the limit. BytesIO hands over its buffer without a copy."""
    buffer = io.BytesIO()
    while buffer.tell() <= limit and (chunk := next(chunks, None)):
        buffer.write(chunk)
    return buffer.getvalue()


def _too_large(path: Path, limit: int) -> InputError:
    return InputError(f"{path}: larger than {limit / (1 << 30):.3g} GiB, the limit for this kind of file")
