"""Prong against transformers' generate, on the CPU in float32: a greedy job and a beam search."""

import itertools
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.client import Client
from benchmarks.comparison import best_of, print_results, read_arguments
from benchmarks.prompts import PROMPTS

# The prompt's tokens, and the width.
_CASES = {"greedy": (64, 1), "beam": (384, 8)}


def main() -> None:
    arguments = read_arguments(__doc__, tokens=32)
    # Neither side may skip work: transformers keeps no prompt between calls, and drafts nothing.
    plain = {"enable_prefix_caching": False, "speculation": False}
    with Client(device="cpu", dtype="float32", **plain) as client:
        config = client.config
        model = AutoModelForCausalLM.from_pretrained(
            config.model, revision=config.revision, dtype=torch.float32
        )
        model.generation_config = GenerationConfig()
        text = client.engine.tokenizer.encode("\n\n".join(itertools.chain(*PROMPTS.values())))
        cases = {}
        for name, (length, width) in _CASES.items():
            job = text[:length], width, arguments.tokens
            rivals = {"prong": partial(_ours, client, *job), "other": partial(_theirs, model, *job)}
            ours, theirs = best_of(arguments.repeats, rivals).values()
            cases[name] = {
                "prompt_tokens": len(job[0]),
                "width": width,
                "prong_seconds": ours.seconds,
                "transformers_seconds": theirs.seconds,
                "speedup": theirs.seconds / ours.seconds,
                "same_tokens": ours.value == theirs.value,
            }
        print_results(client, arguments, cases)


def _ours(client: Client, prompt: list[int], width: int, tokens: int) -> list[int]:
    job = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "repetition_penalty": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    [answer] = client.run([job | ({"beam_width": width} if width > 1 else {})])
    return answer.choices[0]["token_ids"]


def _theirs(model: Any, prompt: list[int], width: int, tokens: int) -> list[int]:
    output = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, num_beams=width)
    return output[0, len(prompt) :].tolist()


if __name__ == "__main__":
    main()
