"""The framing of a log: a header, then checksummed frames."""

import itertools
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from stepstats.errors import InputError
from stepstats.formats.runlog.spool import open_log

Bytes = bytes | bytearray | memoryview

SUFFIX = ".steplog"
VERSION = 1
MAGIC = b"STEPSTAT"
FILE_HEADER = MAGIC + struct.pack("<I", VERSION)

MARKER = b"\xf5SF\xfa"
_FRAME_HEADER = struct.Struct("<4sII")  # Marker, length of the payload, CRC-32 of the payload.
FRAME_HEADER_BYTES = _FRAME_HEADER.size
_SECTION_HEADER = struct.Struct("<I")  # Length of the contents << 4 | section.
SECTION_COUNT = 24  # Any higher kind is skipped.
_EXTENDED = 15  # The header has no room for a higher kind, so it says this, and the next byte has the kind.
_MAX_SECTION_BYTES = (1 << 28) - 2
_SEARCH_BYTES = 1 << 16
_LONG_FRAME_BYTES = 1 << 16
_CHECKED_SECTIONS = 64
# Damage wastes about the file's size in checksums that fail. Only frames inside frames waste its square.
_MAX_WASTE_RATIO, _FREE_WASTE_BYTES = 4, 256 << 20


def section_header(section: int, size: int) -> int:
    return size << 4 | section


def section_parts(section: int, contents: Bytes) -> tuple[Bytes, ...]:
    """A payload is these parts, for any number of sections, joined."""
    if len(contents) <= _MAX_SECTION_BYTES:
        if section > _EXTENDED:
            return _SECTION_HEADER.pack(section_header(_EXTENDED, len(contents) + 1)) + bytes([section]), contents
        return _SECTION_HEADER.pack(section_header(section, len(contents))), contents
    # Readers join the pieces of a section, so a long one can be cut anywhere.
    return section_parts(section, contents[:_MAX_SECTION_BYTES]) + section_parts(section, contents[_MAX_SECTION_BYTES:])


def decode_payloads(payloads: Iterable[bytes]) -> list[bytes]:
    """The contents of each section, joined over all payloads, indexed by section."""
    sections: list[list[Bytes]] = [[] for _ in range(SECTION_COUNT)]
    unpack = _SECTION_HEADER.unpack_from
    for payload in payloads:
        position, size = 0, len(payload)
        source = memoryview(payload) if size > 4096 else payload  # A view is slower to make, but saves a copy.
        while position < size:
            (header,) = unpack(payload, position)
            start = position + 4
            position = start + (header >> 4)
            if (section := header & 15) != _EXTENDED:
                sections[section].append(source[start:position])
            elif start < min(position, size) and _EXTENDED < payload[start] < SECTION_COUNT:
                sections[payload[start]].append(source[start + 1 : position])
    return [b"".join(pieces) for pieces in sections]


def frame_header(payload: bytes) -> bytes:
    return _FRAME_HEADER.pack(MARKER, len(payload), zlib.crc32(payload))


class FrameReader:
    """Reads a log that may be damaged, or still growing: each pass goes on where the last one stopped."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.position = 0  # After the last intact frame.
        self._is_seeking = False
        self.damaged_bytes = 0  # Between intact frames.
        self.tail_bytes = 0  # After the last intact frame: torn, or being written.
        self.is_at_end = False  # The last pass read all that there was.

    def payloads(
        self, most: int | None = None, *, most_bytes: int | None = None, file: BinaryIO | None = None
    ) -> Iterator[bytes]:
        """Stops after `most` frames, or after the frame that takes it `most_bytes` further.

        `file` is the log, if the caller has opened it. It is closed afterwards.
        """
        with file or open_log(self.path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            count, stop = 0, size if most_bytes is None else self.position + most_bytes
            is_at_limit = False
            if self.position or self._read_file_header(file):
                file.seek(self.position)
                for payload in itertools.islice(self._read_frames(file, size), most):
                    count += 1
                    yield payload
                    if is_at_limit := self.position >= stop:
                        break
            self.tail_bytes = max(size - self.position, 0)
        self.is_at_end = not (self.tail_bytes and (is_at_limit or count == most))

    def peek(self, most_bytes: int) -> tuple[bytes, int]:
        """The bytes from `position` on, unchecked, and how many more follow them."""
        with open_log(self.path) as file:
            if not (self.position or self._read_file_header(file)):
                return b"", 0
            size = file.seek(0, os.SEEK_END)
            file.seek(self.position)
            contents = file.read(max(min(most_bytes, size - self.position), 0))
        return contents, max(size - self.position - len(contents), 0)

    def seek(self, offset: int) -> None:
        """Goes on at the first intact frame that starts at `offset` or later. What is passed over is no damage."""
        self.position, self._is_seeking = offset, True

    def _read_file_header(self, file: BinaryIO) -> bool:
        header = file.read(len(FILE_HEADER))
        if header == FILE_HEADER:
            self.position = len(header)
            return True
        if FILE_HEADER.startswith(header):
            return False
        version = int.from_bytes(header[len(MAGIC) :], "little")
        if not header.startswith(MAGIC) or not version:  # The frames behind a damaged header may still be intact.
            self.position = self.damaged_bytes = len(header)
            return True
        raise InputError(
            f"{self.path}: run log format {version} needs a newer stepstats; this reads {VERSION}. "
            "If none wrote it, its bytes 8 to 11 are damaged"
        )

    def _read_frames(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        start, header_size = self.position, _FRAME_HEADER.size
        may_waste = _MAX_WASTE_RATIO * size + _FREE_WASTE_BYTES
        while start + header_size <= size:
            marker, length, checksum = _FRAME_HEADER.unpack(file.read(header_size))
            end = start + header_size + length
            if marker == MARKER and end <= size and (length < _LONG_FRAME_BYTES or _sections_fill(file, length)):
                if zlib.crc32(payload := file.read(length)) == checksum:
                    if not self._is_seeking:
                        self.damaged_bytes += start - self.position
                    self._is_seeking = False
                    self.position = start = end
                    yield payload
                    continue
                if (may_waste := may_waste - length) < 0:
                    raise InputError(f"{self.path}: not a stepstats run log: its frames overlap")
            start = file.seek(_next_marker(file, start + 1, size))


def _sections_fill(file: BinaryIO, length: int) -> bool:
    """Whether a payload of this length may start here. Reading by a damaged length could take gigabytes."""
    start = position = file.tell()
    for _ in range(_CHECKED_SECTIONS):
        position = file.seek(int.from_bytes(file.read(_SECTION_HEADER.size), "little") >> 4, os.SEEK_CUR)
        if position >= start + length:
            break
    else:
        position = start + length
    file.seek(start)
    return position == start + length


def _next_marker(file: BinaryIO, position: int, size: int) -> int:
    stride = 256
    while position < size:
        file.seek(position)
        if (offset := file.read(stride + len(MARKER) - 1).find(MARKER)) >= 0:
            return position + offset
        position, stride = position + stride, min(2 * stride, _SEARCH_BYTES)
    return size
