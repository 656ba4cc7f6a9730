"""The Python API and the handler, on an engine in this process."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, field_validator
from transformers import AutoTokenizer

from prong import LLM, RequestError, StartupError
from prong.handler import make_handler
from prong.jobs import limits
from prong.jobs.job import parse_job
from prong.service.prepare_job import prepare
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_sentencepiece_tokenizer
from tests.support.worker import join_stream

CONTEXT = 2048
FIELDS = {"n": 2, "seed": 4, "max_tokens": 12, "return_token_ids": True}
ENDLESS = {"prompt": "the dog", "n": 8, "max_tokens": CONTEXT, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", max_model_len=CONTEXT, kv_cache_tokens=32_768) as llm:
        yield llm


async def collect(chunks):
    return [chunk async for chunk in chunks]


def handle(llm, job_input):
    return asyncio.run(collect(make_handler(llm.engine)({"input": job_input})))


def tokens_until_idle(engine, before):
    deadline = time.monotonic() + 60
    while (stats := engine.stats()).held_pages or stats.running_jobs or stats.waiting_jobs:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return stats.generated_tokens - before.generated_tokens


def test_every_way_in_gives_the_same_choices(llm):
    choices = llm.generate("the dog", **FIELDS)
    assert [choice["index"] for choice in choices] == [0, 1]
    assert join_stream(llm.stream("the dog", **FIELDS)) == choices
    assert asyncio.run(llm.generate_async("the dog", **FIELDS)) == choices
    assert join_stream(asyncio.run(collect(llm.stream_async("the dog", **FIELDS)))) == choices
    assert handle(llm, {"prompt": "the dog", "sampling_params": FIELDS}) == [choices]


def test_threads_share_the_engine(llm):
    def generate(seed):
        return llm.generate("the dog", seed=seed, max_tokens=8)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(generate, range(4))) == list(map(generate, range(4)))


def test_a_list_of_prompts_or_chats_gives_each_its_own_choices(llm, monkeypatch):
    monkeypatch.setattr("prong.llm._AT_ONCE", 2)
    prompts = ["the dog", [7, 8, 9], "a", (7,), "the lazy dog"]
    assert llm.generate(prompts, **FIELDS) == [llm.generate(each, **FIELDS) for each in prompts]
    chats = [[{"role": "user", "content": text}] for text in ("the dog", "a")]
    expected = [llm.generate(messages=chat, **FIELDS) for chat in chats]
    assert asyncio.run(llm.generate_async(messages=chats, **FIELDS)) == expected
    assert llm.generate([]) == []


def test_a_bad_prompt_in_a_list_is_named_before_any_runs(llm):
    before = llm.engine.stats()
    with pytest.raises(RequestError, match=r"^prompt\[1\]: "):
        llm.generate(["the dog", [10**6]])
    assert tokens_until_idle(llm.engine, before) == 0


def test_generate_works_inside_an_event_loop(llm):
    async def notebook():
        return llm.generate(["the dog"], **FIELDS)

    assert asyncio.run(notebook()) == [llm.generate("the dog", **FIELDS)]


def test_an_interrupt_ends_the_jobs(llm):
    def interrupt(*_):
        if llm.engine.stats().running_jobs:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before, handler = llm.engine.stats(), signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(**ENDLESS | {"prompt": ["the dog", "a"]})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert tokens_until_idle(llm.engine, before) < 4 * CONTEXT


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    is_lazy: bool


class Unicorn(Pet):
    @field_validator("kind")
    @classmethod
    def _refuse(cls, _):
        raise ValueError("is no unicorn")


def test_a_pydantic_class_gives_instances(llm):
    fields = {"response_format": Pet, "seed": 1, "max_tokens": 200}
    for [choice] in llm.generate(["the dog", "a"], **fields):
        assert choice["parsed"].model_dump() == json.loads(choice["text"])
    assert join_stream(llm.stream("a", **fields))[0]["text"] == choice["text"]
    for change in ({"max_tokens": 2}, {"response_format": Unicorn}):
        assert llm.generate("a", **fields | change)[0]["parsed"] is None


@pytest.fixture
def llm_with_tools(folder):
    template = "{{ tools | tojson }}{% for each in messages %}{{ each | tojson }}{% endfor %}"
    with LLM(folder, device="cpu", kv_cache_tokens=CONTEXT, chat_template=template) as llm:
        yield llm


def test_a_tools_call_is_a_message_that_the_chat_can_go_on_from(llm_with_tools):
    llm = llm_with_tools
    function = {"name": "adopt", "parameters": Pet.model_json_schema()}
    fields = {"tools": [{"type": "function", "function": function}], "seed": 1, "max_tokens": 300}
    chat = [{"role": "user", "content": "the dog"}]
    [choice] = llm.generate(
        messages=chat, tool_choice="required", parallel_tool_calls=False, **fields
    )
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "adopt")
    Pet.model_validate_json(call["function"]["arguments"])
    chat += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
    [answer] = llm.generate(messages=chat, tool_choice="none", response_format=Pet, **fields)
    assert answer["message"] == {"role": "assistant", "content": answer["text"]}
    assert isinstance(answer["parsed"], Pet)
    with pytest.raises(RequestError, match=r"^tools: needs messages"):
        llm.generate("the dog", **fields)
    with pytest.raises(RequestError, match=r"^tools: cannot be streamed"):
        llm.stream(messages=chat, **fields)


def test_a_drawn_seed_replays_the_job(llm):
    choices = llm.generate("the dog", n=2, max_tokens=8)
    assert llm.generate("the dog", n=2, max_tokens=8, seed=choices[0]["seed"]) == choices


def test_a_chat_is_its_templates_ids(llm, folder):
    messages = [{"role": "user", "content": "the dog"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=True, return_dict=False
    )
    fields = FIELDS | {"chat_template_kwargs": {"enable_thinking": True}}
    choices = llm.generate(ids, **FIELDS)
    assert llm.generate(messages=messages, **fields) == choices
    assert llm.generate("the dog", apply_chat_template=True, **fields) == choices


def test_a_job_chooses_its_special_tokens_and_how_its_chat_ends(tmp_path):
    folder = write_tiny_model(tmp_path)
    for stale in folder.glob("tokenizer*"):
        stale.unlink()
    write_sentencepiece_tokenizer(folder)
    template = "{{ messages[0].content }}{% if add_generation_prompt %} dog{% endif %}"
    tokenizer, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "the"}]
    with LLM(folder, device="cpu", kv_cache_tokens=256, chat_template=template) as llm:

        def ids(**fields):
            return prepare(llm.engine, parse_job(fields))[0].prompt.token_ids

        bos, *bare = tokenizer.encode("the dog")
        assert ids(prompt="the dog") == ids(messages=chat, add_special_tokens=True) == [bos, *bare]
        assert ids(messages=chat) == ids(prompt="the dog", add_special_tokens=False) == bare
        assert ids(messages=chat, add_generation_prompt=False) == tokenizer.encode("the")[1:]


def test_logprobs_name_their_tokens(llm, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    [choice] = llm.generate("the lazy dog", logprobs=2, prompt_logprobs=0, max_tokens=3, seed=1)
    first, *prompt_rows = choice["prompt_logprobs"]
    assert first is None
    assert [row["token_id"] for row in prompt_rows] == tokenizer.encode("the lazy dog")[1:]
    assert [len(row["top"]) for row in choice["logprobs"]] == [2, 2, 2]
    for row in prompt_rows + choice["logprobs"] + choice["logprobs"][0]["top"]:
        assert row["token"] == tokenizer.decode([row["token_id"]])
    total = sum(row["logprob"] for row in choice["logprobs"])
    assert choice["cumulative_logprob"] == pytest.approx(total, abs=1e-4)


def test_a_text_that_plainly_cannot_fit_is_refused_unless_it_is_to_be_truncated(llm):
    text = "the dog " * (llm.engine.tokenizer.max_token_chars * CONTEXT // 8 + 1)
    with pytest.raises(RequestError, match=f"^prompt: .* {CONTEXT} tokens.* {len(text)} char"):
        llm.generate(text)
    assert llm.generate(text, truncate_prompt_tokens=5, max_tokens=1)[0]["usage"]["input"] == 5
    with pytest.raises(RequestError, match="can be truncated"):
        llm.generate("a" * (limits.MAX_TRUNCATED_PROMPT_CHARS + 1), truncate_prompt_tokens=5)


def test_what_a_template_leaves_out_does_not_count(llm):
    message = {"role": "user", "content": "Hi", "unread": "a" * 10**6}
    assert llm.generate(messages=[message], max_tokens=1)[0]["usage"]["input"] < 30


def test_closing_a_stream_ends_its_job(llm):
    before = llm.engine.stats()
    stream = llm.stream(**ENDLESS)
    next(stream)
    stream.close()
    assert tokens_until_idle(llm.engine, before) < 4 * CONTEXT


def test_a_task_cancelled_between_chunks_frees_its_pages(llm):
    before = llm.engine.stats()
    # Held here, so that the garbage collector cannot be what ends the job.
    chunks = make_handler(llm.engine)({"input": ENDLESS | {"stream": True}})

    async def consume():
        async for _ in chunks:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    async def main():
        await asyncio.wait([asyncio.create_task(consume())])
        return await asyncio.to_thread(tokens_until_idle, llm.engine, before)

    assert asyncio.run(main()) < 4 * CONTEXT


def test_a_stream_may_pass_from_task_to_task(llm):
    async def main():
        chunks = llm.stream_async("the dog", max_tokens=40, ignore_eos=True)
        first = await asyncio.create_task(anext(chunks))
        return [first, *await collect(chunks)]

    assert join_stream(asyncio.run(main()))[0]["usage"]["output"] == 40


def test_errors_are_raised(llm, tmp_path):
    with pytest.raises(RequestError, match=r"^stream: "):
        llm.generate("the dog", stream=True)
    with pytest.raises(RequestError, match=r"^prompt: "):
        asyncio.run(llm.generate_async([10**6]))
    with pytest.raises(StartupError):
        LLM(tmp_path)


EDGES = {
    "n": [1, 3],
    "best_of": [3],
    "beam_width": [1, 3],
    "min_tokens": [3],
    "temperature": [0, 5e-324, 1e-40, 1e6],
    "top_k": [1, 511, 2**31 - 1, 10**30],
    "top_p": [0, 5e-324, 1],
    "min_p": [1, 5e-324],
    "seed": [0, 2**63 - 1],
    "repetition_penalty": [1e-6, 1e6],
    "frequency_penalty": [-2],
    "logit_bias": [{"2": 100}, {"511": -100}],
    "allowed_token_ids": [[2], [7, 7, 511]],
    "bad_words": [["the", " "]],
    "no_repeat_ngram_size": [1, 2**31 - 1],
    "stop": ["e", "\ufffd"],
    "stop_token_ids": [[7]],
    "truncate_prompt_tokens": [-1, 1, 10**30],
    "logprobs": [0, 20],
    "prompt_logprobs": [0, 20],
    "guided_choice": [[""], ["a", "ab", "a"]],
    "ignore_eos": [True],
    "return_token_ids": [True],
    "stream": [True],
}
edge_fields = st.lists(
    st.sampled_from([(name, value) for name, values in EDGES.items() for value in values]),
    max_size=5,
).map(dict)


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(["the dog", "🙂", [0]]), st.sampled_from([0, 1, 5]), edge_fields)
def test_values_at_the_edges_get_an_answer_or_the_jobs_own_error(llm, prompt, max_tokens, fields):
    chunks = handle(llm, {"prompt": prompt, "max_tokens": max_tokens} | fields)
    if "error" in chunks[-1]:
        assert not chunks[-1]["error"].startswith(("engine:", "worker:"))
    else:
        assert all(choice["usage"]["output"] <= max_tokens for choice in join_stream(chunks))
