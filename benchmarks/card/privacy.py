"""Keeps tokens, keys and private paths out of what a user will attach to a bug."""

import re
import sysconfig
from collections.abc import Callable, Mapping

from benchmarks.offline import ROOT

Redactor = Callable[[str], str]

_SECRET_NAME = re.compile(
    r"(TOKEN|KEY|PASS|PASSWD|PASSWORD|AUTH)(_|$)|SECRET|CREDENTIAL|WEBHOOK", re.IGNORECASE
)
# A long run of letters and digits, whatever its variable is called.
_SECRET_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{16})[\w.+=-]+")
_SHORTEST_SECRET = 4
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z\d]{20,}")
_URL = re.compile(r"\b[a-z][a-z\d+]*://[^\s'\"]+")
_PATH = re.compile(r"(?<![\w./>~-])~?/(?:[^\s/'\":,()\[\]]+/)+")


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """No stage needs one, and none may reach the network."""
    kept = {name: value for name, value in environment.items() if not _SECRET_NAME.search(name)}
    return kept | {"HF_HUB_OFFLINE": "1"}


def redactor(environment: Mapping[str, str]) -> Redactor:
    """Secrets become their variables' names. A path in the clone or in Python's libraries becomes
    relative, and any other keeps only its last part."""
    swaps = {f"{ROOT}/": ""}
    for kind in ("stdlib", "purelib"):
        swaps[f"{sysconfig.get_path(kind)}/"] = "<python>/"
    for name, value in environment.items():
        if _SECRET_NAME.search(name) or _SECRET_VALUE.fullmatch(value):
            lines = (line.strip() for line in value.splitlines())
            swaps |= {line: f"<{name}>" for line in lines if len(line) >= _SHORTEST_SECRET}
        else:
            # These are named whole, since a folder's name may hold spaces.
            folders = (part.rstrip("/") for part in value.split(":") if part.startswith("/"))
            swaps = {folder: "<path>" for folder in folders if folder.count("/") > 1} | swaps
    longest_first = sorted(swaps, key=len, reverse=True)
    known = re.compile("|".join(map(re.escape, longest_first)))

    def redact(text: str) -> str:
        text = known.sub(lambda found: swaps[found[0]], _URL.sub("<url>", text))
        return _PATH.sub("<path>/", _HUB_TOKEN.sub("<token>", text))

    return redact
