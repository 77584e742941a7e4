"""Small changes that keep an input well-formed enough to get past its outermost parser."""

import copy
import json
import re

import numpy as np
from google.protobuf.message import Message

from stepstats.formats.runlog.frames import FILE_HEADER, FrameReader, decode_payloads, frame_header, section_parts
from stepstats.formats.runlog.rows import DTYPES, Section

NUMBERS = [0, 1, -1, 2, 7, 255, 1000, 70_000, (1 << 31) - 1, -(1 << 31), 1 << 40, 1 << 62, (1 << 63) - 1, -(1 << 63)]
TEXTS = ["", "/", ":", "^", "a:1", "a:-1", "a:" + "9" * 30, "^a", "//a/", "\x1b[2J\n", "[/x]", "\u00b2", "/gpu:0", "%s"]
VALUES = [*NUMBERS, *TEXTS, 1 << 70, 0.5, 1e300, None, True, [], {}, [[]], [-1], ["a"], {"a": None}, "\udcff"]


def mangled_bytes(chance, contents):
    data = bytearray(contents)
    for _ in range(chance.choice([1, 1, 3])):
        at, other, size = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1), chance.choice([1, 1, 8, 99])
        data[at : at + size] = chance.choice([b"", chance.randbytes(size), b"\xff" * size, data[other : other + size]])
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.1 else data)


def mangled_text(chance, text):
    """Lines are dropped or repeated, and words take the place of others."""
    pieces = re.split(chance.choice([r"(?<=\n)", r"([\w.-]+)"]), text)
    for _ in range(chance.choice([1, 3, 20])):
        pieces[chance.randrange(len(pieces))] = chance.choice(
            ["", str(chance.choice(NUMBERS)), *chance.choices(pieces, k=4)]
        )
    return "".join(pieces)


def mangle_json(chance, document):
    places, waiting = [], [document]
    for holder in waiting:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                waiting.append(holder[key])
    if not places:
        return
    holder, key = chance.choice(places)
    alike = [each[own] for each, own in places if own == key or type(each[own]) is type(holder[key])]
    same_key = [each[own] for each, own in places if own == key]
    same_type = [value for value in VALUES if type(value) is type(holder[key])] or VALUES
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(chance.choice(chance.choice([VALUES, same_type, same_type, alike, same_key])))


def mangle_message(chance, root):
    places, waiting = [], [root]
    for message in waiting:
        present = [field for field, _ in message.ListFields()]
        for field in [*present, chance.choice(message.DESCRIPTOR.fields)] if message.DESCRIPTOR.fields else ():
            value = getattr(message, field.name)
            places.append((message, field))
            if field.message_type and field in present:
                values = [value] if isinstance(value, Message) else value.values() if hasattr(value, "keys") else value
                waiting += [each for each in values if isinstance(each, Message)]
    # A kind of field first, so that rare ones get as many turns as common ones.
    field = chance.choice(list(dict.fromkeys(field for _, field in places)))
    peers = [message for message, own in places if own is field]
    message, peer = chance.choice(peers), getattr(chance.choice(peers), field.name)
    value = getattr(message, field.name)
    odd = chance.choice({field.TYPE_STRING: TEXTS, field.TYPE_BYTES: [b"", b"\xff" * 3]}.get(field.type, NUMBERS))
    try:
        if isinstance(value, str | bytes | int | float):
            setattr(message, field.name, chance.choice([odd, peer]))
        elif isinstance(value, Message):
            value.CopyFrom(peer)
        elif value and chance.random() < 0.4:
            del value[chance.choice(sorted(value) if hasattr(value, "keys") else range(len(value)))]
        elif hasattr(value, "keys") and value and peer:
            value[chance.choice(sorted(value))].CopyFrom(peer[chance.choice(sorted(peer))])
        elif chance.random() < 0.2 or hasattr(value, "keys"):
            message.ClearField(field.name)
        elif field.message_type:
            value.append(chance.choice(list(peer))) if peer else value.add()
        else:
            at = chance.randrange(len(value) + 1)
            value[:] = [*value[:at], chance.choice([odd, *peer[:2]]), *value[at + 1 :]]
    except (ValueError, TypeError, AttributeError):  # The field cannot hold it.
        message.ClearField(field.name)


def mangled_log(chance, path):
    """With valid checksums, as a faulty writer would leave it."""
    frames = [decode_payloads([payload]) for payload in FrameReader(path).payloads()]
    for _ in range(chance.choice([1, 1, 2, 5])):
        section = chance.choice(sorted({kind for frame in frames for kind, contents in enumerate(frame) if contents}))
        frame = chance.choice([frame for frame in frames if frame[section]])
        if (choice := chance.random()) < 0.1 and len(frames) > 1:
            frames.remove(frame)
        elif choice < 0.15:
            frames.insert(chance.randrange(len(frames)), list(frame))
        elif section == Section.SAVED:
            frame[section] = mangled_bytes(chance, frame[section])
        elif section in DTYPES:
            frame[section] = _mangled_rows(chance, np.frombuffer(frame[section], DTYPES[section]).copy())
        else:
            lines = list(map(json.loads, frame[section].splitlines()))
            mangle_json(chance, lines)
            frame[section] = b"".join(json.dumps(line).encode() + b"\n" for line in lines)
    payloads = (b"".join(part for each in enumerate(frame) for part in section_parts(*each)) for frame in frames)
    return FILE_HEADER + b"".join(frame_header(payload) + payload for payload in payloads)


def _mangled_rows(chance, rows):
    column = rows[chance.choice(rows.dtype.names)]
    which = chance.choice([slice(None), chance.randrange(len(rows))])
    column[which] = chance.choice([np.int64(chance.choice(NUMBERS)).astype(column.dtype), chance.choice(list(column))])
    return rows.tobytes()
