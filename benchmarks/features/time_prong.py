"""The child process that times a feature on Prong, through its handler."""

from functools import partial

from benchmarks.client import Client
from benchmarks.features import feature_of
from benchmarks.features.feature import Setup
from benchmarks.ours import release_engine, run_workload
from benchmarks.protocol import Plan, report_workloads


def main(plan: Plan) -> None:
    feature = feature_of(plan)
    feature.provide_files()
    for setup in feature.prong():
        if plan.workloads(setup.workloads):
            _time(plan, setup)
            release_engine()


def _time(plan: Plan, setup: Setup) -> None:
    with Client(model=str(setup.model), **setup.settings) as client:
        report_workloads(plan, partial(run_workload, client), among=setup.workloads)


if __name__ == "__main__":
    main(Plan.from_arguments())
