"""Any valid schema is taken, and the grammar and the check together let only valid answers by.

The oracle is the `jsonschema` package, which shares no validation with the checker.
"""

import http.server
import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import jsonschema_rs
import psutil
import pydantic
import pytest

from prong.engine.constraints import checkers as checkers_module
from prong.engine.constraints.checkers import Checkers
from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.constraints.constraint import UnsatisfiableError
from prong.engine.constraints.limits import MAX_OPTIONAL_PROPERTIES
from prong.engine.constraints.patterns import regular_parts, respelled
from prong.engine.constraints.schema import prepare_schema
from prong.engine.errors import InternalError, RequestError
from prong.engine.request import SentSchema, Structure
from prong.engine.text.tokenizer import Tokenizer
from tests.engine.constraints.schemas import (
    PYDANTIC,
    TEXT,
    WHOLE,
    WRITTEN,
    any_schema,
    random_value,
)
from tests.engine.constraints.test_grammar import accepts, random_walk
from tests.support.tokenizers import ids_of, write_letter_tokenizer

AS_WRITTEN = jsonschema_rs.FancyRegexOptions(syntax="engine")


@pytest.fixture(scope="module")
def checkers():
    made = Checkers()
    yield made
    made.close()


def sent(schema):
    return SentSchema(json.dumps(schema), "guided_json")


def can_write(tokenizer, compiler, schema, text):
    return accepts(tokenizer, compiler.compile(Structure("json", json.dumps(schema))), text)


def spelled(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantics_schemas(tokenizer, compiler, checkers, name):
    annotation, good, bad = PYDANTIC[name]
    model = pydantic.create_model("Model", value=annotation)
    schema = model.model_json_schema()
    good, bad = spelled({"value": good}), spelled({"value": bad})
    model.model_validate_json(good)
    assert can_write(tokenizer, compiler, schema, good)
    assert checkers.find_violation(sent(schema), good) is None
    is_written = can_write(tokenizer, compiler, schema, bad)
    assert not is_written or checkers.find_violation(sent(schema), bad).keywords


@pytest.mark.parametrize("name", WRITTEN)
def test_written_schemas(tokenizer, compiler, checkers, name):
    schema, good, bad, keyword, is_enforced = WRITTEN[name]
    assert can_write(tokenizer, compiler, schema, spelled(good))
    assert checkers.find_violation(sent(schema), spelled(good)) is None
    assert can_write(tokenizer, compiler, schema, spelled(bad)) != is_enforced
    named = checkers.find_violation(sent(schema), spelled(bad)).keywords
    assert set(keyword.split("|")) & set(named)


def generated(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        schema = {"allOf": [any_schema(rng)], "$defs": {"inner": any_schema(rng, 1)}}
        yield rng, schema, jsonschema.Draft202012Validator(schema)


def test_the_check_agrees_with_the_oracle_and_the_grammar_is_no_stricter(checkers, seed=0):
    invalid = stopped = 0
    for rng, schema, oracle in generated(seed, 150):
        values = [random_value(rng) for _ in range(15)]
        try:
            rule = prepare_schema(json.dumps(schema)).rule
        except UnsatisfiableError:
            assert not any(map(oracle.is_valid, values)), schema
            continue
        relaxed = jsonschema.Draft202012Validator(json.loads(in_python(rule[len("%json") :])))
        for value in values:
            is_valid = oracle.is_valid(value)
            found = checkers.find_violation(sent(schema), json.dumps(value))
            assert (found is None) == is_valid, (schema, value)
            assert relaxed.is_valid(value) or not is_valid, (schema, value)
            invalid += not is_valid
            stopped += not relaxed.is_valid(value)
    assert stopped > 0.8 * invalid > 300


def in_python(text):
    """JSON whose patterns have Rust's escapes, with Python's."""
    return re.sub(r"\\x\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", text)


def test_a_walk_passes_the_check_only_if_it_is_valid(tokenizer, compiler, checkers):
    verdicts = []
    for rng, schema, oracle in generated(1, 80):
        try:
            start = compiler.compile(Structure("json", json.dumps(schema)))
        except RequestError as error:
            assert "no value fits" in str(error)
            continue
        for text in filter(None, (random_walk(rng, tokenizer, start) for _ in range(3))):
            # The oracle reads floats, and its "$" and "." treat line ends in Python's way.
            if not re.search(r"[0-9][eE]|[0-9]{15}|\\[nru]", text):
                verdicts.append(checkers.find_violation(sent(schema), text) is None)
                assert verdicts[-1] == oracle.is_valid(json.loads(text)), (schema, text)
    assert verdicts.count(True) > 100


def random_pattern(rng, depth=2):
    atoms = [
        *"ab.^$ ",
        r"\d",
        r"\W",
        r"\S",
        r"\b",
        r"\-",
        "{",
        "[a-b-]",
        r"[^\w(]",
        "[][&]",
        "a{,2}",
    ]
    pieces = []
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.4:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            repeat = rng.choice(["", "", "?", "+"]) * (opener in ("(", "(?:"))
            pieces.append(f"{opener}{random_pattern(rng, depth - 1)}{'a' * bool(repeat)}){repeat}")
        else:
            pieces.append(rng.choice([*atoms, "(?<!a)", "|"]))
    return "".join(pieces)


def test_patterns_mean_what_they_do_in_re_and_their_regular_parts_no_more(checkers):
    rng = random.Random(0)
    for _ in range(150):
        pattern = "^" * rng.randint(0, 1) + random_pattern(rng)
        parts = {"allOf": [{"pattern": each} for each in regular_parts(respelled(pattern))]}
        loose = jsonschema_rs.JsonTextValidator(parts, pattern_options=AS_WRITTEN)
        for _ in range(10):
            text = "".join(rng.choices("aab1- (]{&é", k=rng.randint(1, 4)))
            matches = bool(re.search(pattern, text, re.ASCII))
            found = checkers.find_violation(sent({"pattern": pattern}), spelled(text))
            assert (found is None) == matches, (pattern, text)
            assert loose.is_valid(spelled(text)) or not matches, (pattern, text)


@pytest.mark.parametrize("schema", [TEXT, TEXT | {"maxLength": 6}, {}, TEXT | {"format": "path"}])
def test_a_string_takes_any_whole_unicode_escape(tokenizer, compiler, schema):
    for text, is_json in [
        (r'"Z\u00fcrich"', True),
        (r'"\u4E2D\u0000\ud83d\ude42"', True),
        (r'"\ud83d"', False),
        (r'"\ude42"', False),
        (r'"\ud83d\u0041"', False),
    ]:
        assert can_write(tokenizer, compiler, schema, text) == is_json


def test_an_escape_that_could_not_be_finished_cannot_be_begun(tmp_path):
    pieces = ['"', "Z", "ü", "u", "n", "\\", "\\u", '"\\u', "0", "1"]
    letters = Tokenizer(write_letter_tokenizer(tmp_path, pieces, eos="<eos>"), 32)

    def allowed(schema, *taken):
        structure = Structure("json", json.dumps(schema))
        constraint = StructureCompiler(letters, letters.eos_ids).compile(structure)
        for piece in taken:
            constraint.advance(pieces.index(piece))
        return {pieces[token_id] for token_id in ids_of(constraint.allowed())}

    patterned = TEXT | {"pattern": r"^[^<]+$"}
    assert allowed(TEXT) - allowed(patterned) == {'"\\u'}
    assert allowed(TEXT, '"', "Z") - allowed(patterned, '"', "Z") == {"\\u"}
    assert allowed(TEXT, '"', "\\") - allowed(patterned, '"', "\\") == {"u", '"\\u'}
    assert "u" in allowed(TEXT | {"pattern": "^u[0-9]+$"}, '"')
    assert allowed({"const": "\x01"}, '"', "\\") == {"u"}


def test_a_name_cannot_hide_behind_an_escape(checkers):
    schema = {"properties": {"a": WHOLE}}
    assert checkers.find_violation(sent(schema), r'{"a": 1, "\u0061": "x"}') == (("type",), "/a")


@pytest.mark.parametrize("count", [501, MAX_OPTIONAL_PROPERTIES])
@pytest.mark.parametrize("is_open", [False, True])
def test_many_optional_properties(tokenizer, compiler, count, is_open):
    properties = {f"p{at}": WHOLE for at in range(count)}
    schema = {"type": "object", "properties": properties, "additionalProperties": is_open}
    assert can_write(tokenizer, compiler, schema, f'{{"p0": 1, "p{count - 1}": 2}}')
    assert not can_write(tokenizer, compiler, schema, '{"p0": 1, "p400": "2"}')


def test_a_violation_names_the_branch_that_was_meant_and_no_text_of_the_answer(checkers):
    tags = {"anyOf": [{"type": "null"}, {"type": "array", "uniqueItems": True}]}
    schema = {"properties": {"rows": {"items": {"additionalProperties": tags}}}}
    found = checkers.find_violation(sent(schema), '{"rows": [{"SECRET": ["SECRET", "SECRET"]}]}')
    assert found == (("anyOf", "uniqueItems"), "/rows/0/*")


@pytest.mark.parametrize("schema", [{"pattern": "(SECRET"}, {"patternProperties": {"[SECRET": {}}}])
def test_a_malformed_pattern_is_refused_at_once(checkers, schema):
    with pytest.raises(RequestError, match=r"^guided_json: .*a pattern is malformed") as caught:
        checkers.admit(sent(schema))
    assert "SECRET" not in str(caught.value)


# Each level of nesting doubles the time of a check.
ENDLESS = {"oneOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "minItems": 1}]}


def test_an_endless_check_fails_alone(monkeypatch):
    monkeypatch.setattr(checkers_module, "MAX_CHECK_SECONDS", 1)
    checkers = Checkers()
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(checkers.find_violation, sent(ENDLESS), "[" * 60 + "]" * 60)
        passed = 0
        while not endless.done():
            assert checkers.find_violation(sent(WHOLE), "1") is None
            passed += 1
    with pytest.raises(RequestError, match=r"^guided_json: checking an answer .* takes over 1 s"):
        endless.result()
    assert passed > 10
    assert checkers.find_violation(sent(ENDLESS), "[]") is None
    checkers.close()


def test_a_check_that_is_killed_is_the_workers_fault():
    checkers, others = Checkers(), psutil.Process().children()
    checkers.admit(sent(ENDLESS))
    [process] = [each for each in psutil.Process().children() if each not in others]
    idle_s = process.cpu_times().user
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(checkers.find_violation, sent(ENDLESS), "[" * 60 + "]" * 60)
        while process.cpu_times().user < idle_s + 0.05:
            time.sleep(0.01)
        process.kill()
    with pytest.raises(InternalError, match="send the job again"):
        endless.result()
    assert checkers.find_violation(sent(ENDLESS), "[]") is None
    checkers.close()


def test_nothing_is_fetched(checkers, tmp_path):
    asked = []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (tmp_path / "a.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/a.json"
        try:
            for schema in (
                {"$ref": url},
                {"not": {"$dynamicRef": url}},
                {"$id": url, "items": {"$ref": "b.json"}},
                {"$ref": (tmp_path / "a.json").as_uri()},
            ):
                with pytest.raises(RequestError, match="none is ever fetched"):
                    checkers.admit(sent(schema))
            unused = {"$schema": url, "$id": url, "$defs": {"a": {"$ref": f"{url}2"}}}
            assert checkers.find_violation(sent(unused | WHOLE), "1") is None
        finally:
            server.shutdown()
    assert not asked
