"""The calls to try. A case is a few factors, from which its body is built."""

import random
import string
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import Any

import orjson

CONTEXT, CACHE_TOKENS = 32_768, 500_000
# The most that RunPod takes.
_JOB_BYTES = 20_000_000
_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
# One token each, in a real vocabulary.
_WORDS = [" the", " and", " for", " was", " not", " you", " one", " all"]

Factors = dict[str, Any]
# Any other factor is a field of the body, or a structure. `calls` are sent together, a `latecomer`
# asks for one token while they run, and `seconds` lengthens the time cap.
_NOT_FIELDS = {
    "via", "route", "prompts", "ids", "equal_ids", "words", "phrase_chars",
    "calls", "latecomer", "seconds",
}  # fmt: skip


def _named(via: str = "http", route: str = "completions", **factors: Any) -> Factors:
    return {"via": via, "route": route, **factors}


# It takes a while to pile up.
_LONG_ANSWER: Factors = {"n": 256, "logprobs": 20, "max_tokens": 1500, "seconds": 20}
NAMED = {
    "prompt-logprobs": _named(ids=500, n=1024, max_tokens=0, prompt_logprobs=20),
    "unread-stream": _named(**_LONG_ANSWER, stream="unread"),
    "unposted-stream": _named("queue", **_LONG_ANSWER, stream="unread"),
    "prompts-stop-ids": _named(prompts=4096, stop_token_ids=20_000),
    "prompts-bad-words": _named(prompts=4096, bad_words=10_000),
    "blocked-preparing": _named(prompts=4096, bad_words=10_000, calls=16, latecomer=True),
    "letter-grammar": _named(gbnf=2, n=1024, max_tokens=256),
    "long-ngram": _named(equal_ids=32_000, no_repeat_ngram_size=8000, n=8),
    "forced-beams": _named(beam_width=1024, force_words=64, max_tokens=256),
    "metadata": _named(metadata=9_990_000),
    "metadata-queued": _named("queue", metadata=6_600_000),
    "truncated-text": _named(words=999_999, truncate_prompt_tokens=100),
    "unfair-list": _named(prompts=4096, max_tokens=64, latecomer=True),
    "biased-jobs": _named("queue", "native", logit_bias=4096, max_tokens=500, calls=257),
    "bias-caches": _named("queue", "native", logit_bias=4096, calls=1000, seconds=30),
    "ambiguous-grammar": _named(ambiguous=1500, max_tokens=64),
    "late-ambiguity": _named(late_ambiguous=1500, max_tokens=64),
    "million-options": _named(choice=1_000_000),
    "long-text": _named(words=7_490_000),
    "long-texts": _named(prompts=230, words=32_000, max_tokens=1),
    "long-chat": _named(route="chat", words=7_490_000),
    "long-text-queued": _named("queue", "native", words=4_990_000),
    "large-answer": _named(n=64, logprobs=20, max_tokens=400),
    "large-chat-answer": _named(route="chat", words=8, **_LONG_ANSWER),
    "large-echo": _named(prompts=16, ids=32_000, echo=True, logprobs=20, max_tokens=0),
    "large-result": _named("queue", "native", n=16, logprobs=20, max_tokens=400),
}

# Small, middling, at the limit, and just past it where there is one. See docs/limits.md.
_LEVELS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["ids", "words"], (8, 1000, CONTEXT - 100, CONTEXT + 1)),
    **dict.fromkeys(["n", "best_of", "beam_width"], (2, 64, 1024, 1025)),
    **dict.fromkeys(["logprobs", "prompt_logprobs"], (0, 5, 20, 21)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids"], (16, 20_000, 300_000, 300_001)),
    "prompts": (2, 64, 4096, 4097),
    "max_tokens": (1, 256, CONTEXT),
    "stop": (2, 32, 256, 257),
    "bad_words": (4, 500, 10_000, 10_001),
    "force_words": (1, 8, 64, 65),
    "phrase_chars": (8, 64, 1024, 1025),
    "logit_bias": (4, 300, 4096, 4097),
    "no_repeat_ngram_size": (2, 100, 8000),
    "choice": (4, 10_000, 1_000_000, 1_000_001),
    "schema": (4, 200, 2000, 2001),
    "regex": (20, 10_000, 500_000, 500_001),
    "gbnf": (2, 200, 2000, 2001),
    **dict.fromkeys(["ambiguous", "late_ambiguous"], (4, 100, 1500)),
}
_OPTIONAL = [
    "n", "logprobs", "prompt_logprobs", "stop", "stop_token_ids", "bad_words",
    "allowed_token_ids", "logit_bias", "no_repeat_ngram_size",
]  # fmt: skip


def _phrases(rng: random.Random, count: int, chars: int) -> list[str]:
    letters = ((string.ascii_lowercase + "   ").encode() * 9)[:256]
    text = rng.randbytes(count * chars).translate(letters).decode()
    return [text[start : start + chars] for start in range(0, len(text), chars)]


def _schema(rng: random.Random, size: int) -> Factors:
    properties = {f"p{index}": {"type": "string", "maxLength": 20} for index in range(size)}
    return {"json": {"type": "object", "properties": properties, "required": list(properties)}}


def _regex(rng: random.Random, size: int) -> Factors:
    return {"regex": "(" + "|".join(_phrases(rng, size // 9 + 1, 8))[: size - 4] + "a)+"}


def _gbnf(rng: random.Random, size: int) -> Factors:
    names = [*(f"w{index}" for index in range(size - 2)), "c"]
    rules = [f"root ::= {names[0]}+", 'c ::= [a-z] | [A-Z] | " "']
    rules += [f'{name} ::= c | "<" {inner}' for name, inner in pairwise(names)]
    return {"grammar": "\n".join(rules)}


def _ambiguous(rng: random.Random, size: int, opening: str = "") -> Factors:
    rules = [f"start: {opening} x", "x: " + " | ".join(f"y{index}" for index in range(size))]
    return {"grammar": "\n".join(rules + [f'y{n}: /[a-z ]/ x? | "{n}"' for n in range(size)])}


_STRUCTURES: dict[str, Callable[[random.Random, int], Factors]] = {
    "choice": lambda rng, size: {"choice": _phrases(rng, size, 10)},
    "schema": _schema,
    "regex": _regex,
    "gbnf": _gbnf,
    "ambiguous": _ambiguous,
    # Its first masks are cheap, so the job is running when it meets a slow one.
    "late_ambiguous": partial(_ambiguous, opening="/[0-9]{3}/"),
}


def factors_of(name: str) -> Factors:
    """A name that is not in NAMED seeds a random product."""
    if name in NAMED:
        return NAMED[name]
    rng = random.Random(name)
    via, route = rng.choice([("queue", "native"), *product(["http", "queue"], _PATHS)])
    names = ["words" if route == "chat" else rng.choice(["ids", "words"]), "max_tokens"]
    names += [each for each in _OPTIONAL if rng.random() < 0.3]
    names += rng.choice([[], [], [], ["best_of"], ["beam_width"], ["beam_width", "force_words"]])
    names += [rng.choice(list(_STRUCTURES))] * (rng.random() < 0.4)
    names += ["prompts"] * (route == "completions" and rng.random() < 0.6)
    names += ["phrase_chars"] * bool({"stop", "bad_words", "force_words"} & set(names))
    case = _named(via, route, **{each: rng.choice(_LEVELS[each][:3]) for each in names})
    if stream := rng.choice(["", "", "read", "unread"]):
        case["stream"] = stream
    if route == "completions" and rng.random() < 0.3:
        case["echo"] = True
        case.pop("prompt_logprobs", None)
    _reconcile(case)
    if rng.random() < 0.15:
        past = rng.choice([each for each in _LEVELS if each in case and _LEVELS[each][3:]])
        case[past] = _LEVELS[past][3]
    return case


def _reconcile(case: Factors) -> None:
    """Lowers factors to the limits that they set on each other."""
    width = case.get("best_of") or case.get("beam_width") or case.get("n", 1)
    prompt_bytes = 6 * case.get("ids", 0) + 4 * case.get("words", 0) + 3
    most = {"n": width, "prompts": min(4096 // width, 19_000_000 // prompt_bytes)}
    if "beam_width" in case:
        most["max_tokens"] = (CACHE_TOKENS - 3 * CONTEXT) // width
    case |= {name: min(case[name], value) for name, value in most.items() if name in case}


def build(case: Factors, vocab: int) -> bytes | None:
    """The HTTP body or the job's input. None if RunPod would not take it."""
    rng, chars = random.Random(0), case.get("phrase_chars", 8)

    def prompt() -> str | list[int]:
        if "words" in case:
            return "".join(rng.choices(_WORDS, k=case["words"]))
        if "equal_ids" in case:
            return [vocab // 2] * case["equal_ids"]
        return rng.choices(range(vocab), k=case.get("ids", 8))

    def ids(count: int, among: range) -> list[int]:
        return [among[index % len(among)] for index in range(count)]

    makers: dict[str, Callable[[Any], Any]] = {
        "stream": bool,
        "stop": lambda count: _phrases(rng, count, chars),
        "bad_words": lambda count: _phrases(rng, count, chars),
        "force_words": lambda count: [_phrases(rng, count, chars) for _ in range(count)],
        "stop_token_ids": lambda count: ids(count, range(vocab // 2, vocab)),
        "allowed_token_ids": lambda count: ids(count, range(vocab // 2 + 100)),
        "logit_bias": lambda count: {str(token): rng.randint(-9, 9) for token in range(count)},
        "metadata": lambda count: [[]] * count,
    }
    # So that a call runs for as long as it asks to.
    body: dict[str, Any] = {"max_tokens": 16, "ignore_eos": True, "seed": 1}
    for name, value in case.items():
        if name in _STRUCTURES:
            body["structured_outputs"] = _STRUCTURES[name](rng, value)
        elif name not in _NOT_FIELDS:
            body[name] = makers[name](value) if name in makers else value
    if "stop_token_ids" in case:
        body["min_tokens"] = body["max_tokens"] // 2
    if case["route"] == "chat":
        body["messages"] = [{"role": "user", "content": prompt()}]
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    else:
        count = case.get("prompts")
        body["prompt"] = [prompt() for _ in range(count)] if count else prompt()
    if case["via"] == "http":
        return orjson.dumps(body)
    routed = {"route": path(case), "body": body} if case["route"] in _PATHS else body
    text = orjson.dumps(routed)
    return text if len(text) <= _JOB_BYTES else None


def path(case: Factors) -> str:
    return _PATHS[case["route"]]
