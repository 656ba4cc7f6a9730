"""`/tokenize` and `/detokenize` against transformers, over HTTP and through the queue."""

import openai
import pytest

from tests.openai.said import CHAT_TOOLS


@pytest.fixture
def post(client):
    root = str(client.base_url).removesuffix("/v1/")
    return lambda route, **body: client.post(root + route, body=body, cast_to=object)


@pytest.mark.parametrize("text", ["", "A rivér 🌊<|im_end|>", "past the context " * 2000], ids=len)
def test_a_text_and_back(post, tokenizer, text):
    ids = tokenizer.encode(text)
    assert post("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post("/detokenize", tokens=ids) == {"prompt": text}


def test_a_chat_has_the_tokens_of_its_prompt(post, tokenizer):
    chat = [{"role": "user", "content": "long " * 3000}]
    variables = {"enable_thinking": True}
    reply = post("/tokenize", messages=chat, tools=CHAT_TOOLS, chat_template_kwargs=variables)
    expected = tokenizer.apply_chat_template(chat, tools=CHAT_TOOLS, **variables)["input_ids"]
    assert (reply["tokens"], reply["token_strs"]) == (expected, None)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {"model": "Org/Tiny"}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/tokenize", {"prompt": "a" * 4_000_001}, "prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_call_is_refused(post, route, body, param):
    with pytest.raises(openai.APIError) as raised:
        post(route, **body)
    assert raised.value.param == param
