"""A schema's patterns, in the syntax of Rust's regex engines.

JSON Schema prescribes JavaScript's syntax, and pydantic passes on Python's or Rust's. One spelling
serves the grammar and the check, so that the two cannot disagree on what a pattern means.
"""

import re

ANY_CHAR = r"[\s\S]"
_HEX = "[0-9a-fA-F]"
# By `format`. Those with a version are pydantic's, which holds a value to it.
UUID_PATTERNS = {"uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"} | {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}

_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}"
    r"|\\[pPxu]\{[\w =^-]*+\}|\\k<\w++>|\\c[a-zA-Z]|\\[1-9][0-9]*+|\\."
)
_POSIX_CLASS = r"\[:[a-z]++:\]"
_IN_CLASS = re.compile(f"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_PIECE = re.compile(
    # A bracket that comes first ends the class in JavaScript, and is a member of it elsewhere.
    rf"\[\^?\](?=[*+?{{|)$]|\Z)|\[\^?+\]?+(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]?"
    rf"|{_ESCAPE}|\(\?P=\w++\)|\(\?<?[=!]|\{{(?:[0-9]++,?+[0-9]*+|,[0-9]++)\}}|.",
    re.DOTALL,
)
# The pieces of a respelled pattern, where a class may hold others.
_RESPELLED_PIECE = re.compile(
    r"\[(?:\\.|\[(?:\\.|[^\]\\])*+\]?|[^\]\\])*+\]?|" + _PIECE.pattern, re.DOTALL
)
_WORD = "[0-9A-Za-z_]"
_CLASSES = {r"\d": "[0-9]", r"\w": _WORD, r"\s": r"[\t-\r\p{Z}\x{FEFF}]"}
_CLASSES |= {escape.upper(): f"[^{members[1:]}" for escape, members in _CLASSES.items()}
_DOT = r"[^\n\r\x{2028}\x{2029}]"
# llguidance masks a whole vocabulary at once only where all printable text is allowed.
_QUICK_DOT = r"[^\n\r]"
_DOT_TAKES_ALL = re.compile(r"\(\?[a-zA-Z]*s")
_OUTSIDE_A_CLASS = {
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
    r"\Z": r"\z",
    "[^]": ANY_CHAR,
    "[]": r"[^\s\S]",
    "{": r"\{",
    "}": r"\}",
}
_IS_SET = re.compile(r"\\[dDwWsSpP]|\[:")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\[1-9k]|\(\?P=")


def respelled(pattern: str) -> str:
    dot = "." if _DOT_TAKES_ALL.search(pattern) else _DOT
    return "".join(dot if p == "." else _respelled_piece(p) for p in _PIECE.findall(pattern))


def is_regular(pattern: str) -> bool:
    pieces = _RESPELLED_PIECE.findall(pattern)
    return not any(piece in _LOOK_AROUND or _BACKREFERENCE.match(piece) for piece in pieces)


def literal(text: str) -> str:
    """Matches `text`, inside a class too."""
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):X}}}" for c in text)


def regular_parts(pattern: str) -> list[str]:
    """Patterns with no look-around or backreference, which all match where a respelled one does."""
    kept: list[str] = []
    # The look-aheads that apply at the start of the text, where each is a pattern of its own.
    leading: list[str] = []
    inside: list[str] = []
    depth, has_branches = 0, False
    for piece in _RESPELLED_PIECE.findall(pattern.replace(_DOT, _QUICK_DOT)):
        if inside or piece in _LOOK_AROUND:
            if not inside:
                outer_depth = depth
            inside.append(piece)
        elif _BACKREFERENCE.match(piece):
            kept.append(f"(?:{ANY_CHAR}*)")
        else:
            kept.append(piece)
            has_branches |= piece == "|" and not depth
        depth += (piece == "(" or piece in _LOOK_AROUND) - (piece == ")")
        if inside and depth == outer_depth:
            alone = f"^(?:{''.join(inside[1:])}"
            if inside[0] == "(?=" and kept == ["^"] and is_regular(alone):
                leading.append(alone)
            inside = []
    return ["".join(kept), *([] if has_branches else leading)]


def _respelled_piece(piece: str) -> str:
    if piece in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[piece]
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("[") and piece.endswith("]"):
        opener = "[^" if piece.startswith("[^") else "["
        return f"{opener}{_respelled_members(piece[len(opener) : -1])}]"
    return _respelled_escape(piece)


def _respelled_members(members: str) -> str:
    """Rust has nested classes and set operations, where the others have plain characters."""
    atoms = _IN_CLASS.findall(members)
    spelled: list[str] = []
    range_end = -1
    for at, atom in enumerate(atoms):
        is_between = atom == "-" and range_end + 1 < at < len(atoms) - 1
        if is_between and not any(map(_IS_SET.match, (atoms[at - 1], atoms[at + 1]))):
            spelled.append(atom)
            range_end = at + 1
        elif atom in ("-", "[", "]", "&", "~"):
            spelled.append("\\" + atom)
        else:
            spelled.append(literal("\b") if atom == r"\b" else _respelled_escape(atom))
    return "".join(spelled)


def _respelled_escape(piece: str) -> str:
    if not piece.startswith("\\") or len(piece) < 2:
        return piece
    if piece in _CLASSES:
        return _CLASSES[piece]
    if piece[1] == "u" and len(piece) in (6, 12) and "{" not in piece:
        units = bytes.fromhex(piece.replace(r"\u", ""))
        # No answer holds half a pair. Its neighbour, which is unassigned, keeps ranges in order.
        return literal(units.decode("utf-16-be", "ignore") or "\ud7ff")
    if piece[1] == "c" and len(piece) == 3:
        return literal(chr(ord(piece[2]) % 32))
    if piece == r"\0":
        return literal("\0")
    return piece if piece[1].isascii() and piece[1].isalnum() else literal(piece[1])
