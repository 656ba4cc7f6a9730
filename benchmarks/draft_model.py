"""SmolLM2-135M drafting for SmolLM2-360M, on chats with nothing to copy, one at a time.

The prompts are model-written, and nothing was tuned on them.
"""

from contextlib import ExitStack
from functools import partial

from benchmarks.client import Client
from benchmarks.comparison import best_of, print_results, read_arguments
from benchmarks.prompts import UNTUNED_PROMPTS
from benchmarks.protocol import Figures
from benchmarks.speculation import counted_run

_SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "kv_cache_tokens": 2048,
    "enable_prefix_caching": False,
}
_DRAFTER = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 5}
_RIVALS: dict[str, Figures] = {
    "off": {"speculation": False},
    "n-grams": {},
    "fixed": {"speculative_config": _DRAFTER | {"adaptive": False}},
    "adaptive": {"speculative_config": _DRAFTER},
}


def main() -> None:
    arguments, cases = read_arguments(__doc__, tokens=128), {}
    fields = {"max_tokens": arguments.tokens, "seed": 1, "return_token_ids": True}
    fields["apply_chat_template"] = True
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(Client(**_SETTINGS, **own)) for name, own in _RIVALS.items()
        }
        for temperature in (0, 0.7):
            prompts = UNTUNED_PROMPTS["open_ended"]
            jobs = [{"prompt": each, "temperature": temperature, **fields} for each in prompts]
            runs = {name: partial(counted_run, client, jobs) for name, client in clients.items()}
            timed = best_of(arguments.repeats, runs)
            for name, run in timed.items():
                (answers, counts), plain = run.value, timed["off"]
                drafted = counts["drafted_tokens"]
                cases[f"{name} at {temperature}"] = {
                    "seconds": run.seconds,
                    "speedup": plain.seconds / run.seconds,
                    "steps": counts["steps"],
                    "output_tokens": sum(map(len, answers)),
                    "drafted_tokens": drafted,
                    "acceptance": counts["accepted_tokens"] / drafted if drafted else None,
                    "same_tokens": answers == plain.value[0],
                }
        print_results(clients["off"], arguments, cases)


if __name__ == "__main__":
    main()
