"""What worker-vllm's clients send, and the fields of vLLM's that they read."""

import asyncio
import json

import openai
import pytest
import torch

from prong.handler import make_handler
from prong.serving import Serving
from tests.support.models import reference_model

MODEL = "Org/Tiny"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
SAMPLING = {"max_tokens": 6, "temperature": 0.7, "seed": 1}
# worker-vllm ignores all of these.
EXTRAS = {"model": "any/name", "batch_size": 8, "use_openai_format": False, "max_batch_size": 50}


@pytest.fixture
def yields(native):
    def run(job, output_format="openai"):
        async def collect():
            handler = make_handler(native.engine, Serving((MODEL,), output_format))
            return [chunk async for chunk in handler({"id": "1", "input": job})]

        return asyncio.run(collect())

    return run


@pytest.fixture
def call(yields):
    def run(route, **body):
        return yields({"openai_route": f"/v1/{route}", "openai_input": body})

    return run


def events(chunks):
    *texts, done, rest = "".join(chunks).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(text.removeprefix("data: ")) for text in texts]


def test_a_messages_job_is_a_chat_completion(yields, native):
    [expected] = native.generate(messages=CHAT, **SAMPLING)
    job = {"messages": CHAT, "prompt": "Overruled", "sampling_params": SAMPLING} | EXTRAS
    [reply] = yields(job)
    reply = openai.types.chat.ChatCompletion.model_validate(reply, strict=True)
    assert (reply.model, reply.choices[0].message.content) == (MODEL, expected["text"])
    assert reply.usage.prompt_tokens == expected["usage"]["input"]
    deltas = [event["choices"][0]["delta"] for event in events(yields(job | {"stream": True}))]
    assert "".join(delta.get("content", "") for delta in deltas) == expected["text"]
    [old] = yields(job, "worker-vllm")
    assert old["choices"][0]["tokens"] == [expected["text"]]
    assert yields(job, "native") == [{"error": "batch_size: unknown field"}]


def test_a_prompt_job_is_a_text_completion(yields, native):
    fields = {"seed": 1, "ignore_eos": True}
    [expected] = native.generate("A river", max_tokens=16, **fields)
    job = {"prompt": "A river", "apply_chat_template": True, "seed": 2} | EXTRAS
    [reply] = yields(job | {"sampling_params": fields | {"stream": True, "max_tokens": None}})
    assert (reply["object"], reply["choices"][0]["text"]) == ("text_completion", expected["text"])


def test_sampling_params_take_the_routes_own_fields(yields, saying):
    tools = [{"type": "function", "function": {"name": "a"}}]
    fields = saying('<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>') | {"tools": tools}
    [reply] = yields({"messages": CHAT, "sampling_params": fields})
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


def test_such_a_job_fails_as_a_call_does(yields):
    event, last = yields({"prompt": "a", "sampling_params": {"temprature": 1}, "stream": True})
    assert event == f"data: {last['error']}\n\n"
    assert json.loads(last["error"])["error"]["param"] == "temprature"
    assert yields({}) == [{"error": "prompt: is required, or messages in its place"}]


def test_the_prompts_ids_come_once(call, tokenizer):
    fields = {"return_token_ids": True, "n": 2} | SAMPLING
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert call("chat/completions", messages=CHAT, **fields)[0]["prompt_token_ids"] == ids
    first, *rest = events(call("chat/completions", messages=CHAT, stream=True, **fields))
    assert first["prompt_token_ids"] == ids
    assert "prompt_token_ids" not in str(rest)

    # The second is larger than a stream's pieces.
    prompts = [[5, 6], [7] * 200]
    [reply] = call("completions", prompt=prompts, **fields)
    expected = [(index, prompts[index // 2]) for index in range(4)]
    assert [(each["index"], each["prompt_token_ids"]) for each in reply["choices"]] == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prong.service.replies._PIECE_ROOM", 1000)
        streamed = events(call("completions", prompt=prompts, stream=True, **fields))
    entries = [event["choices"][0] for event in streamed]
    for index, prompt in expected:
        own = [each for each in entries if each["index"] == index]
        assert [each.get("prompt_token_ids") for each in own] == [prompt] + [None] * len(own[1:])
        ids = [token for each in own for token in each["token_ids"]]
        assert ids == reply["choices"][index]["token_ids"]


@pytest.mark.parametrize("begun", ["It is the", "It is the ", ""])
@pytest.mark.parametrize("sent", [{}, {"add_generation_prompt": False}])
def test_a_final_message_is_continued(call, tokenizer, begun, sent):
    chat = [*CHAT, {"role": "assistant", "content": begun}]
    fields = {"continue_final_message": True, "return_token_ids": True, "max_tokens": 1} | sent
    [reply] = call("chat/completions", messages=chat, **fields)
    assert tokenizer.decode(reply["prompt_token_ids"]) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nName a river.<|im_end|>\n"
        f"<|im_start|>assistant\n{begun}"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": CHAT, "add_generation_prompt": True},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}]}]},
    ],
)
def test_what_cannot_be_continued_is_refused(call, fields):
    [failure] = call("chat/completions", continue_final_message=True, **fields)
    assert json.loads(failure["error"])["error"]["param"] == "continue_final_message"


def test_a_chats_prompt_logprobs_are_by_token_id_with_ranks(call, model):
    fields = {"prompt_logprobs": 3, "return_token_ids": True, "max_tokens": 1, "n": 2}
    [reply] = call("chat/completions", messages=CHAT, **fields)
    ids, rows = reply["prompt_token_ids"], reply["prompt_logprobs"]
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert rows[0] is None
    for own, row, scores in zip(ids[1:], rows[1:], expected[:-1], strict=True):
        top = scores.topk(3).indices.tolist()
        ranks = {own: None} | {token: rank for rank, token in enumerate(top, 1)}
        assert [(int(token), each["rank"]) for token, each in row.items()] == [*ranks.items()]
        logprobs = [each["logprob"] for each in row.values()]
        assert logprobs == pytest.approx(scores[[*ranks]].tolist(), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_usage_has_cached_and_reasoning_tokens(call, saying, tokenizer, stream):
    fields = {"messages": CHAT, "cache_salt": f"{stream}", "n": 2, "reasoning_effort": "low"}
    fields |= saying("a dog</think>the river") | {"stream": stream}

    def usage():
        chunks = call("chat/completions", stream_options={"include_usage": True}, **fields)
        return openai.types.CompletionUsage(**(events(chunks) if stream else chunks)[-1]["usage"])

    first, second = usage(), usage()
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (first.prompt_tokens - 1) // 16 * 16 > 0
    reasoning = 2 * len(tokenizer.encode("a dog</think>"))
    assert first.completion_tokens_details.reasoning_tokens == reasoning


@pytest.mark.parametrize("size", [5000, 10**6], ids=["tokens", "characters"])
def test_the_context_error_has_the_phrases_that_clients_look_for(call, size):
    [failure] = call("chat/completions", messages=[{"role": "user", "content": "\x01" * size}])
    error = json.loads(failure["error"])["error"]
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")
    assert "This model's maximum context length is" in error["message"]
    assert "prompt is too long" in error["message"]
    assert "exceeds the context window" in error["message"]
