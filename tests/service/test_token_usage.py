import random
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest

from prong import LLM
from prong.chat_formats.syntax import ReasoningSyntax
from prong.engine.request import ChoiceDelta, SamplingParams
from prong.engine.scheduling.sequence_group import Prompt
from prong.service.token_usage import ChatUsage, TokenUsage
from tests.support.models import write_tiny_model

FORMAT = SimpleNamespace(reasoning=ReasoningSyntax("<think>", "</think>", "<think>"))


def cut(rng, whole):
    edges = sorted(rng.sample(range(1, len(whole)), rng.randrange(len(whole))))
    return [whole[start:end] for start, end in pairwise([0, *edges, len(whole)])]


@pytest.mark.parametrize(
    ("prompt", "reasoning", "rest"),
    [
        ("Hi", "\n<think>a </thin b</think>", "c <think>d</think>"),
        ("Hi<think>\n", "a b</think>", " c"),
        ("Hi", "<think>never closed", ""),
        ("Hi", "", "<thin air <think>a</think>"),
        ("Hi<think></think>", "", "a</think>b"),
    ],
)
def test_reasoning_is_counted_however_its_tokens_and_deltas_are_cut(prompt, reasoning, rest):
    rng = random.Random(0)
    for _ in range(100):
        tokens = cut(rng, (reasoning + rest).encode())
        tokenizer = SimpleNamespace(token_bytes=tokens.__getitem__, decode=lambda _: prompt)
        request = SimpleNamespace(prompt=Prompt([0]), params=SamplingParams(n=2))
        usage = ChatUsage([request], tokenizer, FORMAT)
        for ids in cut(rng, [*range(len(tokens))]):
            for index in range(2):
                usage.add(ChoiceDelta(index, "", ids, ids[-1] + 1))
        starts = [0, *accumulate(map(len, tokens[:-1]))]
        assert usage.reasoning == 2 * sum(start < len(reasoning) for start in starts)
        assert usage.output == 2 * len(tokens)


def test_each_prompts_cached_tokens_count_once(tmp_path):
    first, second = [5] * 40, [6] * 20
    with LLM(write_tiny_model(tmp_path), device="cpu", kv_cache_tokens=1024) as llm:

        def usage_of(prompts, stream=False, **params):
            params = SamplingParams(max_tokens=3, ignore_eos=True, n=2, **params)
            requests = llm.engine.prepare(prompts, params)
            usage = TokenUsage(requests)
            for deltas in llm.engine.submit(requests, stream):
                for delta in deltas:
                    usage.add(delta)
            return usage.prompt, usage.cached, usage.output

        assert usage_of([first]) == (40, 0, 6)
        assert usage_of([first, second], stream=True) == (60, 32, 12)
        assert usage_of([first, second], use_beam_search=True, best_of=3) == (60, 48, 12)
        assert usage_of([first], cache_salt="other") == (40, 0, 6)
        assert llm.engine.stats().cached_prompt_tokens == 80
