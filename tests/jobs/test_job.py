import dataclasses
import json
import math
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prong.engine.constraints.limits import MAX_GRAMMAR_CHARS
from prong.engine.errors import RequestError
from prong.engine.request import MAX_BIAS_ENTRIES, ProcessorCall, SamplingParams, Structure
from prong.jobs import limits
from prong.jobs.job import Chat, parse_job
from prong.jobs.sampling_fields import SamplingFields

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}
SCHEMA_TEXT = '{"type":"object","properties":{"z":{},"a":{}}}'


def params(**fields):
    return parse_job({"prompt": "Hi"} | fields).params


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"not": value}
    return value


def test_defaults_are_the_engines():
    job = parse_job({"prompt": "Hi"})
    assert dataclasses.astuple(job)[2:] == (False, False, None)
    assert job.params == SamplingParams()


def test_null_means_the_default():
    nulls = dict.fromkeys(SamplingFields.field_names())
    assert params(**nulls, sampling_params=nulls, messages=None, stream=None) == SamplingParams()


def test_every_engine_parameter_can_be_set():
    same = {
        "n": 2,
        "best_of": 3,
        "max_tokens": 9,
        "min_tokens": 1,
        "temperature": 0.5,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": -2.0,
        "frequency_penalty": 2.0,
        "seed": 2**63 - 1,
        "no_repeat_ngram_size": 3,
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "truncate_prompt_tokens": -1,
        "truncation_side": "right",
        "logprobs": 0,
        "prompt_logprobs": 20,
        "use_beam_search": True,
        "length_penalty": 0.0,
        "early_stopping": "never",
        "cache_salt": "pepper",
    }
    sent = {
        "logit_bias": {"5": -100},
        "allowed_token_ids": [1, 2],
        "bad_words": ["no"],
        "stop": "\n",
        "stop_token_ids": [3],
        "guided_regex": "a+",
        "logits_processors": [{"name": "A", "kwargs": {"k": [1]}}, {"name": "B"}],
        "force_words": ["one", ["two", "2"]],
        "model": "sql",
    }
    read = {
        "adapter": "sql",
        "logit_bias": {5: -100.0},
        "allowed_token_ids": (1, 2),
        "bad_words": ("no",),
        "stop": ("\n",),
        "content_stops": None,  # An OpenAI chat makes them of its stops.
        "stop_token_ids": (3,),
        "structure": Structure("regex", "a+"),
        "logits_processors": (ProcessorCall("A", {"k": [1]}), ProcessorCall("B")),
        "force_words": (("one",), ("two", "2")),
    }
    assert vars(params(sampling_params=same | sent)) == same | read


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": "0.7", "n": 3.0}, {"temperature": 0.7, "n": 3}),
        ({"ignore_eos": "true"}, {"ignore_eos": True}),
        ({"seed": -1, "top_k": -1}, {"top_k": 0}),
        ({"seed": -(2**63), "stop": ""}, {"seed": -(2**63)}),
        ({"seed": -2, "stop": ["", "a"]}, {"seed": -2, "stop": ("a",)}),
        ({"top_k": 10**30}, {"top_k": 0}),
        ({"n": "2", "sampling_params": {"n": 2.0}}, {"n": 2}),
        ({"stop": "a", "sampling_params": {"stop": ["a"]}}, {"stop": ("a",)}),
        ({"n": 2, "sampling_params": {"n": None}}, {"n": 2}),
        ({"beam_width": 4, "best_of": 4}, {"use_beam_search": True, "best_of": 4}),
        ({"best_of": 2, "length_penalty": 0}, {"best_of": 2, "length_penalty": 0}),
        ({"length_penalty": 1, "early_stopping": False, "force_words": []}, {}),
        ({"max_batch_size": 50, "min_batch_size": 1, "batch_size_growth_factor": 3}, {}),
        ({"spaces_between_special_tokens": False, "response_format": {"type": "text"}}, {}),
        ({"apply_chat_template": True}, {"max_tokens": None}),
        ({"apply_chat_template": True, "max_tokens": 0}, {"max_tokens": 0}),
    ],
)
def test_spellings(fields, expected):
    assert params(**fields) == SamplingParams(**expected)


@pytest.mark.parametrize(
    ("fields", "kind", "spec"),
    [
        ({"structured_outputs": {"json": SCHEMA}}, "json", SCHEMA_TEXT),
        ({"structured_outputs": {"json": {}}}, "json", "{}"),
        ({"guided_json": json.dumps(SCHEMA, indent=1)}, "json", SCHEMA_TEXT),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            "json",
            SCHEMA_TEXT,
        ),
        ({"structured_outputs": {"json_object": True}}, "json", '{"type":"object"}'),
        ({"response_format": {"type": "json_object"}}, "json", '{"type":"object"}'),
        ({"structured_outputs": {"regex": "a"}, "guided_regex": "a"}, "regex", "a"),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, "grammar", 'start: "a"'),
        ({"guided_grammar": 'start: "a"'}, "grammar", 'start: "a"'),
        ({"structured_outputs": {"choice": ["b", "a"]}}, "choice", ("b", "a")),
        ({"guided_choice": ["b", "a"]}, "choice", ("b", "a")),
    ],
)
def test_structures(fields, kind, spec):
    assert params(**fields).structure == Structure(kind, spec)


def test_a_large_catalogue_passes():
    options = [f"item-{number}" for number in range(100_000)]
    assert params(guided_choice=options).structure.spec == tuple(options)


def test_chats():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    job = parse_job(
        {"messages": [{"role": "user", "content": parts}, call], "chat_template_kwargs": {"x": 1}}
    )
    assert job.prompts == [Chat([{"role": "user", "content": "a\nb"}, call], {"x": 1})]
    assert parse_job({"prompt": "Hi", "apply_chat_template": True}).prompts == [Chat([USER], {})]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"temprature": 1}, "temprature: unknown field; the nearest known one is temperature"),
        ({"sampling_params": {"max_new_tokens": None}}, "max_new_tokens: .* is max_tokens"),
        ({"structured_outputs": {"regexp": "a"}}, r"structured_outputs\.regexp: .* is regex"),
        ({"sampling_params": {"stream": True}}, "stream: belongs beside sampling_params"),
        ({"sampling_params": []}, "sampling_params: should be an object"),
        ({"n": 2, "sampling_params": {"n": 3}}, "n: has one value in sampling_params and another"),
        ({"prompt": None}, "prompt: is required"),
        ({"prompt": 5}, "prompt: should be one text or one list"),
        ({"prompt": ["12", "13"]}, "prompt: should be one text or one list"),
        ({"prompt": [1, True]}, "prompt: token ids should be integers"),
        ({"prompt": [1, -1]}, r"prompt\[1\]: should be greater than or equal to 0"),
        ({"prompt": "\ud800"}, "prompt: .*lone surrogate"),
        ({"prompt": [1], "apply_chat_template": True}, "apply_chat_template: needs a text"),
        ({"messages": [USER]}, "prompt: give either prompt or messages"),
        ({"messages": []}, "messages: should not be empty"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\]: needs a role"),
        ({"messages": [USER, {"role": "user"}]}, r"messages\[1\]: needs content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, ".*needs the image's URL"),
        ({"messages": [USER | {"content": "\udfff"}]}, "messages: .*lone surrogate"),
        ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs: needs messages"),
        ({"n": 0}, "n: should be greater than or equal to 1"),
        ({"n": 1025}, "n: should be less than or equal to 1024"),
        ({"n": 1.5}, "n: should be an integer"),
        ({"logprobs": True}, "logprobs: should be a number"),
        ({"logprobs": 21}, "logprobs: .* 20"),
        ({"temperature": math.nan}, "temperature: should be a finite number"),
        ({"temperature": "inf"}, "temperature: should be a finite number"),
        ({"repetition_penalty": 0}, "repetition_penalty: should be greater"),
        ({"seed": 2**63}, "seed: should be less"),
        ({"seed": -(2**63) - 1}, "seed: should be greater"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: should be at least 1, or -1"),
        ({"logit_bias": {"5": 101}}, r"logit_bias\.5: .* 100"),
        ({"logit_bias": {"5": math.nan}}, r"logit_bias\.5: "),
        ({"logit_bias": dict.fromkeys(range(MAX_BIAS_ENTRIES + 1), 1)}, "logit_bias: .* 4,096"),
        ({"allowed_token_ids": []}, "allowed_token_ids: should not be empty"),
        ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop: should have at most 256 entries"),
        ({"stop": "a" * (limits.MAX_STOP_CHARS + 1)}, r"stop\[0\]: .* 1,024 characters"),
        ({"n": 3, "best_of": 2}, "best_of: should be at least n, which is 3"),
        ({"n": 3, "beam_width": 2}, "beam_width: should be at least n"),
        ({"min_tokens": 257}, "min_tokens: should be at most max_tokens, which is 256"),
        ({"beam_width": 2, "best_of": 3}, "beam_width: differs from best_of"),
        ({"beam_width": 2, "use_beam_search": False}, "beam_width: .*use_beam_search is false"),
        ({"beam_width": 2, "max_tokens": 0}, "max_tokens: should be at least 1 in a beam"),
        ({"force_words": ["a"]}, "force_words: works only in a beam search"),
        ({"beam_width": 2, "force_words": [[]]}, r"force_words\[0\]: should not be empty"),
        ({"early_stopping": True}, "early_stopping: works only in a beam search"),
        ({"early_stopping": "always"}, 'early_stopping: should be true, false or "never"'),
        ({"length_penalty": 2}, "length_penalty: .*needs best_of or beam_width"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "structured_outputs: .*only one"),
        ({"guided_choice": []}, "guided_choice: should not be empty"),
        ({"guided_json": "{"}, "guided_json: is not valid JSON"),
        ({"guided_json": {"maximum": math.inf}}, "guided_json: should hold only finite numbers"),
        ({"guided_json": nested(limits.MAX_JSON_DEPTH + 1)}, "guided_json: should nest at most"),
        ({"guided_json": {"enum": [0] * limits.MAX_JSON_VALUES}}, "guided_json: .* values"),
        ({"guided_json": {"const": "a" * MAX_GRAMMAR_CHARS}}, "guided_json: .* characters"),
        ({"response_format": {"type": "json_schema"}}, "response_format: json_schema and"),
        ({"logits_processors": [{}]}, r"logits_processors\[0\]\.name: is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_field_and_the_cause(fields, error):
    with pytest.raises(RequestError) as raised:
        params(**fields)
    assert re.match(error, str(raised.value))


SECRET = "my secret"
INNER_NAMES = ["role", "content", "type", "text", "json", "choice", "schema", "name", "kwargs"]
NAMES = sorted(SamplingFields.field_names())
OUTER_NAMES = ["prompt", "messages", "sampling_params", "chat_template_kwargs", "stream"]
any_text = st.text(st.characters(categories=["L", "N", "Cs", "Cc"]), max_size=4)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 5)
    | st.integers()
    | st.floats()
    | any_text
    | st.sampled_from([SECRET, "text", "user", "json_schema", "never", "1"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(INNER_NAMES + NAMES) | any_text, inner, max_size=3)
    ),
    max_leaves=6,
)
near_jobs = st.dictionaries(st.sampled_from(NAMES + OUTER_NAMES), json_values, max_size=2)


@settings(
    max_examples=600, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(json_values | near_jobs | near_jobs.map(lambda fields: {"prompt": SECRET} | fields))
def test_any_json_value_is_a_job_or_a_clear_error(job_input):
    try:
        job = parse_job(job_input)
    except RequestError as error:
        assert re.fullmatch(r"[ -~]+: [ -~]+", str(error))
        assert SECRET not in str(error)
    else:
        json.dumps(dataclasses.asdict(job), allow_nan=False, ensure_ascii=False).encode()
