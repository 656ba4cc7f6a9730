"""Greedy chats, one at a time, with speculation on and off.

All the prompts are model-written. N-grams were tuned on those whose kind is not "untuned".
"""

from functools import partial

from benchmarks.client import Client
from benchmarks.comparison import best_of, print_results, read_arguments
from benchmarks.prompts import PROMPTS, UNTUNED_PROMPTS
from benchmarks.workloads import Job

# Small, so that two engines fit on one device. A repeat must not find its prompt cached.
_SETTINGS = {"kv_cache_tokens": 8192, "enable_prefix_caching": False}
_KINDS = PROMPTS | {f"untuned_{kind}": prompts for kind, prompts in UNTUNED_PROMPTS.items()}


def main() -> None:
    arguments = read_arguments(__doc__, tokens=128)
    fields = {"max_tokens": arguments.tokens, "temperature": 0, "return_token_ids": True}
    with Client(speculation=True, **_SETTINGS) as on, Client(speculation=False, **_SETTINGS) as off:
        cases = {}
        for kind, prompts in _KINDS.items():
            jobs = [{"prompt": prompt, "apply_chat_template": True, **fields} for prompt in prompts]
            rivals = {"on": partial(counted_run, on, jobs), "off": partial(counted_run, off, jobs)}
            fast, plain = best_of(arguments.repeats, rivals).values()
            (answers, counts), (plain_answers, plain_counts) = fast.value, plain.value
            drafted, accepted = counts["drafted_tokens"], counts["accepted_tokens"]
            cases[kind] = {
                "seconds_on": fast.seconds,
                "seconds_off": plain.seconds,
                "speedup": plain.seconds / fast.seconds,
                "steps_on": counts["steps"],
                "steps_off": plain_counts["steps"],
                "output_tokens": sum(map(len, answers)),
                "drafted_tokens": drafted,
                "accepted_tokens": accepted,
                "acceptance": accepted / drafted if drafted else None,
                "same_tokens": answers == plain_answers,
            }
        print_results(on, arguments, cases)


def counted_run(client: Client, jobs: list[Job]) -> tuple[list[list[int]], dict[str, int]]:
    """Each answer's tokens, and what the jobs added to the engine's counts."""
    before = vars(client.engine.stats())
    answers = client.run(jobs, concurrency=1)
    counts = {name: now - before[name] for name, now in vars(client.engine.stats()).items()}
    return [answer.choices[0]["token_ids"] for answer in answers], counts


if __name__ == "__main__":
    main()
