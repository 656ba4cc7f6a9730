"""The child process that times the engine with no interface: no reply is ever written."""

import asyncio

from benchmarks.client import Client
from benchmarks.protocol import Outcome, Plan, Trace, report_workloads
from benchmarks.workloads import Job, Workload
from prong.jobs.job import parse_job
from prong.service.prepare_job import prepare


def main(plan: Plan) -> None:
    async def send(job_input: Job, slots: asyncio.Semaphore) -> Trace:
        async with slots:
            trace, job = Trace(), parse_job(job_input)
            async for deltas in client.engine.submit(prepare(client.engine, job), stream=False):
                trace.chunk_arrived()
                trace.tokens += sum(delta.output_tokens for delta in deltas)
        return trace

    async def send_all(workload: Workload, jobs: list[Job]) -> list[Trace]:
        slots = asyncio.Semaphore(workload.concurrency)
        return await asyncio.gather(*(send(job, slots) for job in jobs))

    with Client(model=plan.model, speculation=False) as client:
        report_workloads(
            plan, lambda workload, jobs: Outcome(asyncio.run(send_all(workload, jobs)))
        )


if __name__ == "__main__":
    main(Plan.from_arguments())
