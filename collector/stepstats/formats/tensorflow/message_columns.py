"""Fields of many serialized messages as columns, with no Python object for a message.

Protobuf merges messages that are laid end to end. Parsed by a schema in which every field is repeated, they become
one list for each field. A marker before each message puts a mark in every list, which shows whose each value is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from stepstats.trace.table import Array

_Field = descriptor_pb2.FieldDescriptorProto
_NUMBER_MARK = 0x7F3A_91C5_6E0B_D247  # As a time it is in the year 2260.
_BYTES_MARK = b"\xff"  # Neither text nor a message. Python keeps one copy of each single byte.


class Columns:
    """`paths` name the fields to read, as in "memory_stats.temp_memory_size". Only the last part may be repeated."""

    def __init__(self, message_class: Any, messages: Sequence[bytes] | Array, *paths: str) -> None:
        flat_class, marker = _flat_schema(message_class, paths)
        self._count = len(messages)
        self._flat = flat_class.FromString(marker.join([b"", *messages]))

    def numbers(self, path: str) -> Array:
        """An integer for each message, which is 0 where the field is absent."""
        return self._single(np.asarray(self._values(path), np.int64), _NUMBER_MARK, 0)

    def texts(self, path: str) -> Array:
        """Bytes for each message, which are empty where the field is absent."""
        return self._single(self._objects(path), _BYTES_MARK, b"")

    def all_numbers(self, path: str) -> tuple[Array, Array]:
        """Every value of a repeated field, and the message that each is from."""
        return self._all(np.asarray(self._values(path), np.int64), _NUMBER_MARK)

    def all_messages(self, path: str) -> tuple[Array, Array]:
        """The same for a repeated message. They come serialized."""
        return self._all(self._objects(path), _BYTES_MARK)

    def _values(self, path: str) -> Any:
        values = functools.reduce(getattr, path.split("."), self._flat)
        return values if hasattr(values, "__array__") else values[:]  # type: ignore[index]

    def _objects(self, path: str) -> Array:
        values = self._values(path)[:]
        return np.fromiter(values, object, len(values))

    def _single(self, values: Array, mark: int | bytes, default: int | bytes) -> Array:
        starts = np.flatnonzero(self._is_mark(values, mark))
        lasts = np.append(starts[1:], len(values))[: len(starts)] - 1
        result: Array = values[lasts]
        result[lasts == starts] = default
        return result

    def _all(self, values: Array, mark: int | bytes) -> tuple[Array, Array]:
        rows = np.flatnonzero(~self._is_mark(values, mark))
        return values[rows], rows - np.arange(1, len(rows) + 1)

    def _is_mark(self, values: Array, mark: int | bytes) -> Array:
        is_mark: Array = values == np.array(mark, values.dtype)
        if np.count_nonzero(is_mark) != self._count:
            raise DecodeError("a record holds a value that is out of range")
        return is_mark


def field_class(message_class: type[Message], field: str) -> type[Message]:
    """The class of the messages in a field."""
    descriptor: Any = message_class.DESCRIPTOR
    return message_factory.GetMessageClass(descriptor.fields_by_name[field].message_type)


@functools.cache
def _flat_schema(message_class: Any, paths: tuple[str, ...]) -> tuple[type[Message], bytes]:
    file = descriptor_pb2.FileDescriptorProto(name="flat.proto")
    flats = {"Flat": file.message_type.add(name="Flat")}
    marks: dict[str, int | bytes] = {}
    for path in paths:
        flat: Any = flats["Flat"]
        descriptor: Any = message_class.DESCRIPTOR
        *outer, last = path.split(".")
        for part in outer:
            field, name = descriptor.fields_by_name[part], f"{flat.name}_{part}"
            if name not in flats:
                flats[name] = file.message_type.add(name=name)
                flat.field.add(
                    name=part,
                    number=field.number,
                    label=_Field.LABEL_OPTIONAL,
                    type=_Field.TYPE_MESSAGE,
                    type_name=f".{name}",
                )
            flat, descriptor = flats[name], field.message_type
        field = descriptor.fields_by_name[last]
        is_bytes = field.type in (_Field.TYPE_STRING, _Field.TYPE_BYTES, _Field.TYPE_MESSAGE)
        kind = _Field.TYPE_BYTES if is_bytes else _Field.TYPE_INT64
        flat.field.add(name=last, number=field.number, label=_Field.LABEL_REPEATED, type=kind)
        marks[path] = _BYTES_MARK if is_bytes else _NUMBER_MARK

    added = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    flat_class = message_factory.GetMessageClass(added.message_types_by_name["Flat"])
    marker: Any = flat_class()
    for path, mark in marks.items():
        functools.reduce(getattr, path.split("."), marker).append(mark)
    return flat_class, marker.SerializeToString()
