"""Reading calls written as JSON objects, or as a name and its arguments."""

import re

from prong.chat_formats.calls import NAME, OUTER_KEYS, Calls
from prong.chat_formats.json_text import as_json, read_string
from prong.chat_formats.source import Read
from prong.chat_formats.syntax import ARGS, ARGUMENT_KEYS, CALL_ID, GEMMA_CALL

# Parentheses that words follow, as in "[f(x) for x in xs]".
_MENTION = re.compile(r"""\([^()="']*\) +\w""")
_MENTION_CHARS = 64


def read_calls(calls: Calls, has_opener: bool = True) -> Read[None]:
    """One call, or several with or without the brackets of a list.

    With no opener, only a call to a listed tool counts, and only one that is plainly a call.
    """
    source = calls.source
    is_list = yield from source.take_after_space("[")
    yield from source.space()
    if (yield from source.peek("{")):
        read, follows = _read_object, "{"
    elif has_opener or is_list:
        read, follows = _read_named, ""
    else:
        return
    if not (yield from read(calls, has_opener)):
        return
    while True:
        source.hold()
        separator = yield from source.take_after_space(",", ";")
        if not separator and not (yield from source.peek(follows)):
            break
        if not (yield from read(calls, has_opener or read is _read_named)):
            return
    yield from calls.close("}", "]" if is_list else "")


def _read_named(calls: Calls, has_opener: bool) -> Read[bool]:
    """Mistral's `f[ARGS]{...}`, Gemma's `call:f{...}` or Python's `f(...)`. Whether it was one."""
    source = calls.source
    yield from source.space()
    is_marked = has_opener and bool((yield from source.take(GEMMA_CALL)))
    name = yield from source.span(NAME)
    if has_opener:
        if (yield from source.take(CALL_ID)):
            yield from source.span(NAME)
        is_marked |= bool((yield from source.take_after_space(ARGS)))
        yield from source.space()
    bracket = yield from source.peek("(", "{" if has_opener else "")
    is_mistrals = bracket == "{" and calls.syntax.opener and ARGS in calls.syntax.inner_markers
    if not name or not (name in calls.schemas or is_marked or is_mistrals):
        return False
    if not bracket:
        if has_ended := is_marked and bool((yield from source.peek(calls.syntax.closer))):
            calls.start(name)("{}")
        return has_ended
    if not has_opener and _MENTION.match((yield from source.ahead(_MENTION_CHARS))):
        return False
    write = calls.start(name)
    if is_wrapped := (yield from source.peek("({")):
        source.skip(1)
    yield from calls.copy_arguments(name, write)
    if is_wrapped and not (yield from source.take_after_space(")")):
        yield from calls.copy_rest(write)
    return True


def _read_object(calls: Calls, has_opener: bool) -> Read[bool]:
    """Whether a whole call was read. Arguments stream if the name comes before them."""
    source = calls.source
    if not (yield from source.take_after_space("{")):
        return False
    name, started = "", False
    # Arguments that cannot stream: they came first, or inside a string.
    early: list[str] = []
    # Qwen2.5's first template showed doubled braces.
    depth = 1 + len((yield from source.take("{")))
    while True:
        yield from source.space()
        key = yield from read_string(source)
        if not key or not (yield from source.take_after_space(":")):
            return False
        yield from source.space()
        is_object = yield from source.peek("{")
        if key == "function" and is_object and not name:
            source.skip(1)
            depth += 1
            continue
        if key in ARGUMENT_KEYS and not started and not early:
            if is_object:
                yield from calls.copy_arguments(name, calls.start(name) if name else early.append)
                started = bool(name)
            elif (yield from source.take("null", "None")):
                early.append("{}")
            elif (text := (yield from read_string(source))) is not None:
                early.append(text)
            else:
                return False
        elif key == "name" and not name:
            # With no opener, grammars keep a name out of prose only as it is spelled here.
            spelled = has_opener or (yield from _is_listed_name_next(calls))
            name = (yield from read_string(source)) or ""
            if not name or not spelled:
                return False
        elif key == "name" or key not in OUTER_KEYS or (yield from read_string(source)) is None:
            return False
        if name and early and not started:
            text = "".join(early) or "{}"
            write = calls.start(name)
            write(as_json(text, calls.schema(name)) or text)
            yield from calls.copy_stray_arguments(name, write)
            started = True
        if started:
            source.hold(source.release())
        while depth and (yield from source.take_after_space("}")):
            depth -= 1
        if not depth:
            break
        if not (yield from source.take(",")):
            if started and (yield from source.take(calls.syntax.closer)):
                source.release()
            return False
    if not name or not (started or has_opener or calls.syntax.bare):
        return False
    if not started:
        write = calls.start(name)
        write("{}")
        yield from calls.copy_stray_arguments(name, write)
    source.release()
    return True


def _is_listed_name_next(calls: Calls) -> Read[bool]:
    quoted = (quote + name + quote for name in calls.schemas for quote in "\"'")
    return bool((yield from calls.source.peek(*quoted)))
