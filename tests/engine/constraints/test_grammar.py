import itertools
import json
import random
import re

import jsonschema
import pytest
from llguidance import LLParserLimits

from prong.engine.constraints import grammar, time_allowance
from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.constraints.limits import MAX_GRAMMAR_CHARS
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from prong.engine.text.tokenizer import Tokenizer
from prong.engine.token_mask import mask_words
from tests.support.tokenizers import ids_of, write_letter_tokenizer

LEAVES = [
    {"type": "null"},
    {"type": ["boolean", "string"]},
    {"type": "integer", "minimum": -7, "exclusiveMaximum": 130},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 500},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "exclusiveMinimum": -0.5, "maximum": 2.25},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]+$"},
    {"enum": ["é", 'a"b', "a/b\n", 3, None, [1, {"x": 2}]]},
    {"const": "<|im_end|></s>"},
    {"type": "object", "minProperties": 1, "maxProperties": 2},
    {"oneOf": [{"type": "integer"}, {"type": "boolean"}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 12}]},
    {"$ref": "#/$defs/list"},
]
DEFS = {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 2}}

WIDE = {"properties": {str(index): {} for index in range(2001)}}
DOUBLING = "start: T0\n" + "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(12)) + 'T12: ["a"]'


def random_schema(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    a, b, c = (random_schema(rng, depth - 1) for _ in range(3))
    return rng.choice(
        [
            {"anyOf": [a, b]},
            {"type": "array", "items": a, "minItems": rng.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": [a, b], "items": False},
            {
                "type": "object",
                "properties": {"a": a, "maximum": b},
                "required": rng.sample(["a", "maximum"], rng.randint(0, 2)),
                "additionalProperties": rng.choice([False, c]),
            },
        ]
    )


def random_walk(rng, tokenizer, constraint):
    """A finished text, or None. Closing marks are favoured, so that most walks do finish."""
    data = b""
    for _ in range(300):
        ids = ids_of(constraint.allowed()).tolist()
        assert tokenizer.special_ids.isdisjoint(ids)
        if constraint.is_complete() and (not ids or rng.random() < 0.3):
            return data.decode()
        closing = [each for each in ids if tokenizer.token_bytes(each) in b'" ] } ,'.split()]
        token_id = rng.choice(closing if closing and rng.random() < 0.3 else ids)
        constraint = constraint.fork()
        constraint.advance(token_id)
        data += tokenizer.token_bytes(token_id)
    return None


def accepts(tokenizer, constraint, text):
    for token_id in tokenizer.encode_verbatim([text], "test")[0]:
        if token_id not in ids_of(constraint.allowed()):
            return False
        constraint.advance(token_id)
    return constraint.is_complete()


def test_finished_walks_validate_against_generated_schemas(tokenizer, compiler):
    rng = random.Random(0)
    finished = 0
    for _ in range(80):
        schema = random_schema(rng, 2) | {"$defs": DEFS}
        for _ in range(3):
            text = random_walk(
                rng, tokenizer, compiler.compile(Structure("json", json.dumps(schema)))
            )
            if text is not None:
                jsonschema.Draft202012Validator(schema).validate(json.loads(text))
                finished += 1
    assert finished > 200


@pytest.mark.parametrize("gap", range(8))
def test_at_most_16_spaces_stand_between_json_tokens(tokenizer, compiler, gap):
    options = {"whitespace_pattern": " *"}
    structure = Structure("json", json.dumps({"type": "object", "x-guidance": options}))
    parts = ["{", '"a"', ":", "[", "1", ",", "2", "]", "}"]
    for spaces, is_accepted in [("", True), (" \n" * 8, True), (" " * 17, False)]:
        text = "".join([*parts[: gap + 1], spaces, *parts[gap + 1 :]])
        assert accepts(tokenizer, compiler.compile(structure), text) == is_accepted


@pytest.mark.parametrize("pattern", [r"\d{2,4}/[a-f]+", r"(the|é|🙂| )+\.", r"[^a-z]{3}", "^a?$"])
def test_regex_walks_match_in_re(tokenizer, compiler, pattern):
    rng = random.Random(1)
    for _ in range(20):
        text = random_walk(rng, tokenizer, compiler.compile(Structure("regex", pattern)))
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("eos_ids", [set(), {6}, {4, 6}])
@pytest.mark.parametrize(
    ("kind", "spec", "pattern"),
    [
        ("regex", "ab(c|ab){0,2}", "ab(c|ab){0,2}"),
        ("grammar", 'start: "ab" tail?\ntail: "c" | "ba"', "ab(c|ba)?"),
        ("grammar", 'root ::= "ab" tail?\ntail ::= "c" | "ba"', "ab(c|ba)?"),
        ("json", '{"const": "abc"}', '"abc"'),
    ],
)
def test_masks_allow_every_spelling_and_nothing_else(tmp_path, kind, spec, pattern, eos_ids):
    pieces = ["a", "b", "c", "ab", "bc", '"']
    letters = Tokenizer(write_letter_tokenizer(tmp_path, pieces, eos="<eos>"), 32)
    texts = ("".join(chars) for n in range(7) for chars in itertools.product('abc"', repeat=n))
    language = [text for text in texts if re.fullmatch(pattern, text)]

    def check(constraint, text):
        expected = [
            token_id
            for token_id, piece in enumerate(pieces)
            if token_id not in eos_ids and any(each.startswith(text + piece) for each in language)
        ]
        assert constraint.is_complete() == (text in language)
        assert constraint.allowed().shape == (mask_words(32),)
        assert ids_of(constraint.allowed()).tolist() == expected
        for token_id in expected:
            fork = constraint.fork()
            fork.advance(token_id)
            check(fork, text + pieces[token_id])

    check(StructureCompiler(letters, frozenset(eos_ids)).compile(Structure(kind, spec)), "")


@pytest.mark.parametrize(
    ("kind", "spec", "cause"),
    [
        ("json", '{"SECRET"', "not JSON"),
        ("json", "[]", "JSON object"),
        ("json", '{"not": {}}', "no value fits"),
        ("json", '{"type": "integer", "minimum": 3, "maximum": 2}', "minimum (3) is greater"),
        ("json", '{"const": "SECRET", "maxLength": 2}', "no value fits"),
        ("json", '{"required": ["SECRET"], "type": "object", "maxProperties": 0}', "no value fits"),
        ("json", '{"$ref": "#/SECRET"}', "does not exist"),
        ("json", '{"type": "SECRET"}', "type should be"),
        ("json", '{"items": {"minLength": "SECRET"}}', "minLength should be a whole number"),
        ("json", '{"properties": {"SECRET": 7}}', "subschema should be"),
        pytest.param("json", '{"not":' * 500 + "{}" + "}" * 500, "too deeply", id="deep"),
        ("regex", "(SECRET", "unclosed group"),
        ("regex", r"SECRET\bc", "lookarounds"),
        ("regex", r"[^\s\S]", "matches no text"),
        pytest.param("regex", "a" * (MAX_GRAMMAR_CHARS + 1), "limit", id="long"),
        pytest.param("regex", "b" * 99 + "a?" * 3001, "optional parts", id="optional"),
        pytest.param("regex", "(a|)b*(?:|c)d{0,2}" * 751, "optional parts", id="spelled"),
        pytest.param("json", json.dumps({"pattern": "a?" * 3001}), "optional parts", id="pattern"),
        pytest.param("grammar", DOUBLING, "optional parts", id="doubling"),
        pytest.param(
            "grammar",
            "root ::= a a\na ::= " + '"a"? ' * 1501 + "\nb ::= a a",
            "optional parts",
            id="gbnf",
        ),
        pytest.param("json", json.dumps(WIDE), "2000 properties", id="wide"),
        ("grammar", "start: SECRET", "unknown name"),
        ("grammar", 'root ::= "SECRET" (', "Expected ')'"),
        pytest.param("grammar", 'a ::= "a"\n' * 2001, "2000 rules", id="many-rules"),
        ("grammar", "start: <|im_end|>", "special token"),
        ("grammar", "start: <[2]>", "matches no text"),
    ],
)
def test_bad_structures_name_the_cause_and_quote_nothing(compiler, kind, spec, cause):
    with pytest.raises(RequestError, match=f"structured_outputs: .*{re.escape(cause)}") as caught:
        compiler.compile(Structure(kind, spec))
    assert "SECRET" not in str(caught.value)


def test_a_long_chain_of_references_does_not_overflow_the_stack(tokenizer, compiler):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"5000": {"type": "null"}}}
    assert accepts(tokenizer, compiler.compile(Structure("json", json.dumps(schema))), "null")


def test_optional_parts_count_for_each_pattern_alone(tokenizer, compiler):
    fields = {str(n): {"description": "Why? " * 20, "pattern": "^a?b*$"} for n in range(200)}
    structure = Structure("json", json.dumps({"properties": fields}))
    assert accepts(tokenizer, compiler.compile(structure), '{"7":"ab"}')


def test_a_token_outside_the_mask_fails_that_choice_alone(tokenizer, compiler):
    failing, other = (compiler.compile(Structure("regex", "a+")) for _ in range(2))
    with pytest.raises(RequestError, match="could not be followed"):
        failing.advance(tokenizer.encode_verbatim(["b"], "test")[0][0])
    assert accepts(tokenizer, other, "aaa")


def test_lexer_states_left_by_other_jobs_fail_no_job(tokenizer, compiler, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=500))
    structure = Structure("regex", "x{300}|y{300}|z{900}")
    jobs = [compiler.compile(structure) for _ in range(3)]
    assert accepts(tokenizer, jobs[0], "x" * 300)
    assert accepts(tokenizer, jobs[1], "y" * 300)
    with pytest.raises(RequestError, match="too many states"):
        accepts(tokenizer, jobs[2], "z" * 900)
    assert accepts(tokenizer, compiler.compile(structure), "x" * 300)


def test_a_mask_past_the_parsers_limit_is_not_tried_again(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(step_max_items=1))
    monkeypatch.setattr(grammar.Grammar, "replace", lambda *_: pytest.fail("It was replayed."))
    with pytest.raises(RequestError, match="Too many items"):
        compiler.compile(Structure("grammar", "start: s\ns: s s | /[a-z]/"))


def test_a_slow_grammar_fails_its_own_job(compiler, monkeypatch):
    def masks_made(seconds_each):
        clock = itertools.count(step=seconds_each)
        monkeypatch.setattr(time_allowance, "thread_time", lambda: next(clock))
        constraint = compiler.compile(Structure("regex", "a+"))
        for made in range(500):
            try:
                constraint.fork().allowed()
            except RequestError as error:
                assert "takes too long" in str(error)
                return made
        return 500

    assert [masks_made(seconds) for seconds in (0.009, 0.25, 0.1, 0.009)] == [500, 0, 2, 500]


def test_a_slow_draft_leaves_its_job_all_of_its_time(compiler, monkeypatch):
    clock = itertools.count(step=0.15)
    monkeypatch.setattr(time_allowance, "thread_time", lambda: next(clock))
    constraint = compiler.compile(Structure("regex", "a+"))
    trial = constraint.trial()
    expected = trial.allowed()
    with pytest.raises(RequestError, match="takes too long"):
        trial.allowed()
    assert (constraint.allowed() == expected).all()


def test_patterns_too_complex_to_prepare_are_refused(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(initial_lexer_fuel=2_000))
    pattern = "|".join(f".*{letter}.{{25}}{letter}" for letter in "abcdefghijklmnopqrstuvw")
    with pytest.raises(RequestError, match="too complex; simplify"):
        compiler.compile(Structure("regex", pattern))
