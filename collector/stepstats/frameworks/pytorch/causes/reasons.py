"""PyTorch's reasons for compiling again and for breaking a graph, without the program's data.

A guard quotes the values that it compared, and any of them may be a secret. So nothing is copied from a reason but
the parts that match a known form: the names of variables, and the shapes and types of tensors.
"""

import re

from stepstats.trace.cause_notes import Frames, RecompileCause
from stepstats.trace.own_code import is_own_file

_MOST_CHARACTERS = 200
_GUARD_NUMBER = re.compile(r"^[\d/]+: ")
_KEY = r"""\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\]'"]*)\]"""
_VARIABLE = rf"[A-Za-z_]\w*(?:\.\w+|{_KEY})*"
_NAMING_KEY = re.compile(r"(?:\b[LG]|\._modules|\._parameters|\._buffers|\bkwargs)\['(\w+)'\]")
_TENSOR = re.compile(
    rf"tensor '({_VARIABLE})' (size|stride|rank|dtype|requires_grad|dispatch key set) mismatch"
    r"( at index \d+)?(\. expected (?:\d+|[A-Z]\w+), actual (?:\d+|[A-Z]\w+)$)?"
)
_SHAPE = re.compile(rf"[-\d<=>(*+ ]*({_VARIABLE})\.(?:size|stride)\(\)")
_GLOBAL_STATE = re.compile(r"GLOBAL_STATE changed: [a-z_0-9 ]+")
_LENGTH = re.compile(rf"len\(({_VARIABLE})\) [=!]=")
_IDENTITY = re.compile(rf"___check_(?:obj|type)_id\(({_VARIABLE}),")
_VALUE = re.compile(rf"(?:not )?({_VARIABLE})(?:\.item\(\))? (?:==|is|in) ")
_USER_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ([\w<>.]+)$', re.MULTILINE)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)_at_\d+")


def recompile_reason(reason: str) -> tuple[RecompileCause, str]:
    guard = _GUARD_NUMBER.sub("", reason.partition("\n")[0]).partition("  # ")[0].strip()
    if found := _TENSOR.match(guard):
        variable, what, index, values = found.groups("")
        cause: RecompileCause = "shape" if what in ("size", "stride", "rank") else "type"
        return cause, f"tensor '{_without_keys(variable)}' {what} mismatch{index}{values}"
    if found := _GLOBAL_STATE.match(guard):
        return "mode", found[0].strip()[:_MOST_CHARACTERS]
    if found := _SHAPE.match(guard):
        return "shape", f"the shape of {_without_keys(found[1])} left the range that was compiled for"
    if found := _LENGTH.match(guard):
        return "value", f"the length of {_without_keys(found[1])} changed"
    if found := _IDENTITY.match(guard) or _VALUE.match(guard):
        variable = _without_keys(found[1])
        if variable.endswith(".training"):
            return "mode", f"{variable} changed"
        if found.re is _IDENTITY:
            return "object", f"{variable} is another object"
        return "value", f"the value of {variable} changed"
    return "other", "a guard failed"


def guarded_lines(reason: str) -> Frames:
    """The program's lines that used the value which changed, if PyTorch gives them."""
    frames = _USER_FRAME.findall(reason.rpartition("\nUser stack trace:\n")[2] if "\nUser stack" in reason else "")
    return [(file, int(line), plain_function(name)) for file, line, name in reversed(frames) if is_own_file(file)]


def graph_break_reason(reason: str) -> str:
    """The first line is a fixed title where an explanation follows it. Only the rest quotes the program."""
    title, has_explanation, _ = reason.partition("\n  Explanation:")
    if has_explanation and "\n" not in title:
        return title[:_MOST_CHARACTERS]
    if reason.startswith("generic_jump"):
        return "Data-dependent branching"
    return "Code that torch.compile cannot trace"


def plain_function(name: str) -> str:
    """After a graph break, the rest of a function runs under a name that PyTorch makes up."""
    return _RESUMED.sub(r"\1", name)


def _without_keys(variable: str) -> str:
    """The key of a dictionary can be data, unless it is the name of a variable, an attribute or an argument."""
    named = _NAMING_KEY.sub(lambda found: f".{found[1]}" if found[0].startswith(".") else found[1], variable)
    return re.sub(rf"(?!(?<=args)\[\d\]){_KEY}", "[...]", named)[:_MOST_CHARACTERS]
