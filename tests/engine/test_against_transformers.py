import random

import pytest
import torch

from tests.support.models import FAMILIES, SMOL, reference_model, write_tiny_model
from tests.support.rig import Rig
from tests.support.tokenizers import encode_chat


def greedy_reference(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    answer = reference_model(model).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return answer[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_logits_and_greedy_tokens(tmp_path, family):
    folder = write_tiny_model(tmp_path, eos_ids=(), **FAMILIES[family])
    prompt = random.Random(family).choices(range(512), k=150)
    rig = Rig(folder, draws=256)
    rig.run(prompt, max_tokens=0, prompt_logprobs=0)
    expected = reference_model(folder)(torch.tensor([prompt])).logits[0, :-1]
    torch.testing.assert_close(rig.logits[:149], expected, atol=2e-4, rtol=0)

    (choice,) = Rig(folder, prefill_tokens=37).run(prompt, temperature=0, max_tokens=30)
    assert choice.token_ids == greedy_reference(folder, prompt, 30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_logits_are_as_close_as_transformers_own(tiny, dtype):
    prompt = random.Random(0).choices(range(512), k=100)
    rig = Rig(tiny, dtype=dtype, draws=128)
    rig.run(prompt, max_tokens=0, prompt_logprobs=0)
    exact, theirs = (
        reference_model(tiny, each)(torch.tensor([prompt])).logits[0, :-1]
        for each in (torch.float32, dtype)
    )
    assert (rig.logits[:99] - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.5}, *({"no_repeat_ngram_size": n} for n in (1, 2, 3))]
)
def test_processors_that_transformers_has(tiny, options):
    prompt = [5, 9, 5, 9, 7, 5]
    few = list(range(3, 80 if options.get("no_repeat_ngram_size") == 1 else 14))
    (choice,) = Rig(tiny).run(
        prompt, temperature=0, max_tokens=40, allowed_token_ids=few, **options
    )
    allowed = {"prefix_allowed_tokens_fn": lambda *_: few}
    assert choice.token_ids == greedy_reference(tiny, prompt, 40, **options, **allowed)


def test_real_weights_batched_and_with_drafts():
    rig = Rig(SMOL, draft_tokens=16, pages=64)
    chat = [
        {"role": "user", "content": "Repeat this: one red fox, two blue owls, three green eels."}
    ]
    prompts = [
        rig.tokenizer.encode("Quartz is one of the most common"),
        rig.tokenizer.encode("def fibonacci(n):"),
        encode_chat(rig.tokenizer, chat),
    ]
    options = {"temperature": 0, "max_tokens": 24, "logprobs": 3}
    answers = rig.run_together([(prompt, options) for prompt in prompts])
    assert rig.stepper.totals.accepted_tokens > 0
    for prompt, (choice,) in zip(prompts, answers, strict=True):
        assert choice.token_ids == greedy_reference(SMOL, prompt, 24)
        ids = torch.tensor([prompt + choice.token_ids])
        exact = reference_model(SMOL)(ids).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        found = torch.tensor([[logprob for _, logprob in each.top] for each in choice.logprobs])
        torch.testing.assert_close(found, exact.topk(3).values, atol=2e-4, rtol=0)
