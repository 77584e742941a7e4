"""TensorBoard's event files: Events, each framed by its length and two checksums."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
from google.protobuf.message import DecodeError

from stepstats.errors import InputError
from stepstats.protos import Event

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEADER_BYTES = _LENGTH.size + _CHECKSUM.size
_RUN_METADATA_PLUGINS = ("graph_run_metadata", "graph_run_metadata_graph")


def is_event_file(contents: bytes) -> bool:
    """Going by its first twelve bytes: a length and that length's checksum."""
    return _checksum(contents[: _LENGTH.size]) == contents[_LENGTH.size : _HEADER_BYTES]


def run_metadata_in(contents: bytes, path: Path) -> Iterator[bytes]:
    """Each serialized RunMetadata, as TensorFlow 1 or 2 logs it. Raises InputError for damage, or if there is none."""
    plugins: dict[str, str] = {}
    is_empty = True
    for event in events_in(contents, path):
        found = [event.tagged_run_metadata.run_metadata] if event.HasField("tagged_run_metadata") else []
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name:
                plugins[value.tag] = value.metadata.plugin_data.plugin_name
            if plugins.get(value.tag) in _RUN_METADATA_PLUGINS:
                found += value.tensor.string_val[:1]
        is_empty = is_empty and not found
        yield from found
    if is_empty:
        raise InputError(f"{path}: an event file with no run metadata in it")


def events_in(contents: bytes, path: Path) -> Iterator[Event]:
    position = 0
    while position < len(contents):
        header, start = contents[position : position + _HEADER_BYTES], position + _HEADER_BYTES
        if start <= len(contents) and not is_event_file(header):
            raise InputError(f"{path}: the event file is damaged at byte {position:,}")
        if start > len(contents) or (end := start + _LENGTH.unpack_from(header)[0]) + _CHECKSUM.size > len(contents):
            raise InputError(f"{path}: the event file is cut short in the record at byte {position:,}")
        payload = contents[start:end]
        if _checksum(payload) != contents[end : end + _CHECKSUM.size]:
            raise InputError(f"{path}: the event file is damaged in the record at byte {position:,}")
        try:
            event = Event.FromString(payload)
        except (DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: holds TFRecords, but they are not TensorBoard's events") from error
        yield event
        position = end + _CHECKSUM.size


def framed(event: Event) -> bytes:
    """One record of an event file."""
    payload = event.SerializeToString()
    length = _LENGTH.pack(len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def _checksum(contents: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow does so that data which holds checksums can itself be checked."""
    crc = google_crc32c.value(contents)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
