"""The child process that times Prong, through its handler."""

from importlib.metadata import version

from benchmarks.client import Client
from benchmarks.protocol import Figures, Plan, report, report_cold_start, report_workloads
from prong.engine.config import EngineConfig

_UNREPORTED = ("model", "model_caches", "download_dir", "hf_token")
_LIBRARIES = ("torch", "triton", "transformers")


def main(plan: Plan) -> None:
    # Random weights repeat themselves, which would flatter speculation.
    with Client(model=plan.model, speculation=False) as client:
        client.run([{"prompt": "Hello", "max_tokens": 1}])
        report_cold_start(plan)
        report("versions", {name: version(name) for name in _LIBRARIES})
        report("settings", changed_settings(client.config))
        report_workloads(plan, lambda workload, jobs: client.run(jobs, workload.concurrency))


def changed_settings(config: EngineConfig) -> Figures:
    usual, given = vars(EngineConfig(config.model)), vars(config)
    return {
        name: given[name] for name in given.keys() - {*_UNREPORTED} if given[name] != usual[name]
    }


if __name__ == "__main__":
    main(Plan.from_arguments())
