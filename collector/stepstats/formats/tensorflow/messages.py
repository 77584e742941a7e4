"""Parses a file of one of TensorFlow's messages. None of them says which it is, so the contents decide."""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from stepstats.errors import InputError
from stepstats.formats.files import format_suffix
from stepstats.protos import GraphDef, OpLogProto, ProfileProto, RunMetadata, StepStats

TEXT_SUFFIXES = (".pbtxt", ".textproto", ".txtpb", ".txt")

_FIRST_TEXT_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*)*+([a-z_]+)\s*[:{<]")
_NOTHING = "holds no step statistics, graph or op log"
_SAMPLE = 50  # The entries that are looked at closely.
_Field = descriptor_pb2.FieldDescriptorProto


def has_records(step_stats: StepStats) -> bool:
    return any(entry.device and any(record.node_name for record in entry.node_stats) for entry in step_stats.dev_stats)


def _is_run_metadata(metadata: RunMetadata) -> bool:
    graphs = [*metadata.partition_graphs]
    for function in metadata.function_graphs:
        graphs += [*function.partition_graphs, function.pre_optimization_graph]
    return has_records(metadata.step_stats) or any(map(_is_graph, graphs))


def _is_profile(profile: ProfileProto) -> bool:
    return bool(profile.nodes) and all(node.name and node.op for node in profile.nodes.values())


def _is_graph(graph: GraphDef) -> bool:
    is_named = bool(graph.node) and all(node.name and node.op for node in graph.node)
    return is_named and all(map(_fits, graph.node[:_SAMPLE]))


def _is_op_log(log: OpLogProto) -> bool:
    entries = log.log_entries
    if not entries:  # tfprof writes only its table of strings if no op has anything to log.
        texts = log.id_to_string.values()
        return any(texts) and all(text.isprintable() for text in texts) and not len(UnknownFieldSet(log))
    has_facts = any(entry.float_ops or entry.types or entry.HasField("code_def") for entry in entries)
    return has_facts and all(entry.name and _fits(entry) for entry in entries[:_SAMPLE])


def _fits(message: Any) -> bool:
    """A field that has the number of a known one but another type shows that this is some other message."""
    unknown: Any = UnknownFieldSet(message)
    return not any(field.field_number in message.DESCRIPTOR.fields_by_number for field in unknown)


_KINDS: dict[type[Message], Callable[[Any], bool]] = {
    RunMetadata: _is_run_metadata,
    StepStats: has_records,
    ProfileProto: _is_profile,
    GraphDef: _is_graph,
    OpLogProto: _is_op_log,
}


def parse_message(contents: bytes, path: Path, expected: str) -> tuple[Message, bytes | None]:
    """The message, and `contents` if they are its binary form. `expected` is for the error: "a GraphDef"."""
    problem = f"{path}: not {expected}, or else cut short or damaged"
    first = _FIRST_TEXT_FIELD.match(contents)
    field = first[1].decode() if first else ""
    if kinds := [kind for kind in _KINDS if field in kind.DESCRIPTOR.fields_by_name]:
        return _parse_text(contents, path, kinds, problem), None

    is_well_formed = False
    for is_repaired in (False, True):
        for kind, is_plausible in _KINDS.items():
            with contextlib.suppress(DecodeError, RecursionError, UnicodeDecodeError):  # The last in pure Python.
                message = _with_valid_text(kind, contents) if is_repaired else kind.FromString(contents)
                if is_plausible(message):
                    return message, None if is_repaired else contents
                is_well_formed |= kind is RunMetadata
    if format_suffix(path) in TEXT_SUFFIXES:
        return _parse_text(contents, path, [RunMetadata], problem), None
    raise InputError(f"{path}: {_NOTHING}" if is_well_formed else problem)


def _parse_text(contents: bytes, path: Path, kinds: list[type[Message]], problem: str) -> Message:
    from google.protobuf import text_format

    try:
        lines = contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is meant to be text, but it is not UTF-8") from error
    details = []
    for kind in kinds:
        try:
            message = text_format.Parse(lines, kind())
            # The text parser allows deeper nesting than the binary one, which has to read the result later.
            if _KINDS[kind](message := kind.FromString(message.SerializeToString())):
                return message
        except text_format.ParseError as error:
            details.append(f": {str(error)[:200]}")
        except (RecursionError, DecodeError):
            details.append(": nested too deeply")
    raise InputError(problem + details[0] if details else f"{path}: {_NOTHING}")


def _with_valid_text(kind: Any, contents: bytes) -> Any:
    """Protobuf refuses a whole message for one name that is not UTF-8. This spells out such bytes, as in "\\xff"."""
    root = _with_bytes_for_text(kind).FromString(contents)
    waiting: list[tuple[Any, Any]] = [(root, kind.DESCRIPTOR)]
    while waiting:
        message, descriptor = waiting.pop()
        for field, value in message.ListFields():
            true_field = descriptor.fields_by_number[field.number]
            if true_field.type == _Field.TYPE_MESSAGE:
                values = [value] if isinstance(value, Message) else value
                waiting += [(each, true_field.message_type) for each in values]
            elif true_field.type == _Field.TYPE_STRING and isinstance(value, bytes):
                setattr(message, field.name, _spelt_out(value))
            elif true_field.type == _Field.TYPE_STRING:
                value[:] = [_spelt_out(each) for each in value]
    return kind.FromString(root.SerializeToString())


def _spelt_out(text: bytes) -> bytes:
    return text.decode(errors="backslashreplace").encode()


@functools.cache
def _with_bytes_for_text(kind: Any) -> type[Message]:
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: Any) -> None:
        if file.name in added:
            return
        added.add(file.name)
        for dependency in file.dependencies:
            add(dependency)
        copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        messages = list(copy.message_type)
        for message in messages:
            messages += message.nested_type
            message.ClearField("options")  # A map becomes a list, since bytes cannot be keys.
            for field in message.field:
                field.type = _Field.TYPE_BYTES if field.type == _Field.TYPE_STRING else field.type
        pool.AddSerializedFile(copy.SerializeToString())

    add(kind.DESCRIPTOR.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(kind.DESCRIPTOR.full_name))
