"""The child process that times Prong, through its handler."""

from dataclasses import fields
from importlib.metadata import version

from benchmarks.client import Client
from benchmarks.protocol import Plan, report, report_cold_start, report_workloads

_UNREPORTED = ("model", "model_caches", "download_dir", "hf_token")
_LIBRARIES = ("torch", "triton", "transformers")


def main(plan: Plan) -> None:
    # Random weights repeat themselves, which would flatter speculation.
    with Client(model=plan.model, speculation=False) as client:
        client.run([{"prompt": "Hello", "max_tokens": 1}])
        report_cold_start(plan)
        report("versions", {name: version(name) for name in _LIBRARIES})
        config = client.config
        changed = {f.name for f in fields(config) if getattr(config, f.name) != f.default}
        report("settings", {name: getattr(config, name) for name in changed - {*_UNREPORTED}})
        report_workloads(plan, lambda workload, jobs: client.run(jobs, workload.concurrency))


if __name__ == "__main__":
    main(Plan.from_arguments())
