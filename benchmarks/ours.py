"""The child process that times Prong, through its handler."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version

from benchmarks.client import Client
from benchmarks.protocol import (
    SPECULATING,
    Figures,
    Outcome,
    Plan,
    report,
    report_cold_start,
    report_workloads,
)
from benchmarks.workloads import Job, Workload
from prong.engine.config import EngineConfig

_UNREPORTED = ("model", "model_caches", "download_dir", "hf_token")
# The others never have room in a step for a draft.
_DRAFTING = ("single", "chat")
_LIBRARIES = ("torch", "triton", "transformers")


def main(plan: Plan) -> None:
    # Random weights repeat themselves, which would flatter speculation.
    with Client(model=plan.model, speculation=False) as client:
        client.run([{"prompt": "Hello", "max_tokens": 1}])
        report_cold_start(plan)
        report("versions", {name: version(name) for name in _LIBRARIES})
        report("settings", changed_settings(client.config))
        report_workloads(plan, partial(run_workload, client))
    if names := [name for name in plan.names if name in _DRAFTING]:
        del client
        release_engine()
        with Client(model=plan.model, speculation=True) as client:
            report_workloads(replace(plan, names=names), partial(run_workload, client), SPECULATING)


def run_workload(client: Client, workload: Workload, jobs: list[Job]) -> Outcome:
    before = client.engine.stats().accepted_tokens
    answers = client.run(jobs, workload.concurrency)
    return Outcome(answers, client.engine.stats().accepted_tokens - before)


def release_engine() -> None:
    """Frees the memory of one that is closed, for the next."""
    # Imported late, since a cold start is timed from before torch's import.
    from prong.engine.streams import release_spare_memory

    release_spare_memory()


def changed_settings(config: EngineConfig) -> Figures:
    usual, given = vars(EngineConfig(config.model)), vars(config)
    return {
        name: given[name] for name in given.keys() - {*_UNREPORTED} if given[name] != usual[name]
    }


if __name__ == "__main__":
    main(Plan.from_arguments())
