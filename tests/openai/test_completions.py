"""Completions and models by OpenAI's own client, over HTTP and through the queue."""

import openai
import pytest
import torch
from openai.types import Completion, Model

from tests.support.models import reference_model

# The client marks this route as old.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MODEL = "Org/Tiny"
PROMPTS = ["The quick brown", "Un café 🙂", "A river"]


def test_models(client):
    [card] = client.models.list().data
    assert Model.model_validate(card.to_dict(), strict=True).id == MODEL
    with pytest.raises(openai.APIError) as raised:
        client.completions.create(model="other", prompt="a")
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize("as_ids", [False, True], ids=["texts", "ids"])
def test_each_prompt_of_a_list_gets_its_own_choices(client, native, tokenizer, as_ids):
    fields = {"n": 2, "seed": 5, "stop": ["he"]}
    expected = [c for each in PROMPTS for c in native.generate(each, max_tokens=16, **fields)]
    fields |= {
        "model": MODEL.lower(),
        "prompt": tokenizer(PROMPTS).input_ids if as_ids else PROMPTS,
    }
    reply = Completion.model_validate(client.completions.create(**fields).to_dict(), strict=True)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, each["text"], each["finish_reason"]) for index, each in enumerate(expected)
    ]
    assert reply.usage.prompt_tokens == sum(map(len, tokenizer(PROMPTS).input_ids))
    assert reply.usage.completion_tokens == sum(each["usage"]["output"] for each in expected)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.completions.create(stream=True, stream_options=options, **fields)
    assert (last.choices, last.usage, chunks[-1].usage) == ([], reply.usage, reply.usage)
    for choice in reply.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(entry.text for entry in own) == choice.text
        assert [e.finish_reason for e in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("max_tokens", [0, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_transformers_does(client, model, tokenizer, max_tokens, stream):
    prompt, letters = PROMPTS[1], tokenizer.convert_tokens_to_ids(list("abc"))
    reply = client.completions.create(
        model=MODEL,
        prompt=prompt,
        echo=True,
        logprobs=2,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"return_token_ids": True, "allowed_token_ids": letters},
    )
    entries = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    ids = tokenizer.encode(prompt) + [token for entry in entries for token in entry.token_ids]
    text = "".join(entry.text for entry in entries)
    tokens, values, tops, offsets = (
        [item for entry in entries for item in getattr(entry.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert text == tokenizer.decode(ids)
    assert values[0] is tops[0] is None
    expected = reference_model(model)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    for row, token_id, token, value, top in zip(
        expected, ids[1:], tokens[1:], values[1:], tops[1:], strict=True
    ):
        assert value == top[token] == pytest.approx(row[token_id].item(), abs=1e-4)
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
    for token, offset in zip(tokens, offsets, strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)


def test_native_fields_and_keys_pass_through(client):
    extra = {"guided_choice": ["red", "green"], "beam_width": 2, "prompt_logprobs": 0}
    reply = client.completions.create(model=MODEL, prompt=[5, 6], n=2, extra_body=extra)
    assert {choice.text for choice in reply.choices} == {"red", "green"}
    assert reply.choices[0].score >= reply.choices[1].score
    assert reply.choices[0].prompt_logprobs[1]["token_id"] == 6


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt[1]"),
        ({"prompt": [[1], [512]]}, "prompt"),
        ({"prompt": ["a"] * 5, "n": 1024}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_a_bad_call_is_refused(client, fields, param):
    with pytest.raises(openai.APIError) as raised:
        client.completions.create(model=MODEL, **fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_another_route_is_refused(client):
    with pytest.raises(openai.APIError, match="the routes are /v1/chat/completions"):
        client.embeddings.create(model=MODEL, input="Hello")
