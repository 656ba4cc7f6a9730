"""The child process that times a feature on vLLM's engine."""

from benchmarks.features import feature_of
from benchmarks.protocol import Plan, report, report_workloads
from benchmarks.vllm_peer import VERSIONS, Peer


def main(plan: Plan) -> None:
    feature = feature_of(plan)
    feature.provide_files()
    setup = feature.vllm()
    workloads = plan.workloads(setup.workloads).values()
    peer = Peer(str(setup.model), workloads, setup.adapters, **setup.settings)
    report("versions", VERSIONS)
    report_workloads(plan, peer.run, among=setup.workloads)


if __name__ == "__main__":
    main(Plan.from_arguments())
