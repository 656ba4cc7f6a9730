"""The child process that times vLLM's engine alone, with no HTTP and no queue: its best case."""

import uuid
from collections import deque
from functools import partial

import vllm
from vllm.sampling_params import BeamSearchParams, RequestOutputKind

from benchmarks.protocol import Plan, Trace, report, report_cold_start, report_workloads
from benchmarks.workloads import Job, Workload


def main(plan: Plan) -> None:
    workloads = plan.workloads().values()
    llm = vllm.LLM(
        plan.model,
        max_model_len=max(16384, *(w.prompt_tokens[1] + w.output_tokens[1] for w in workloads)),
        # Its beam search asks for twice the width.
        max_logprobs=max(256, *(2 * workload.width for workload in workloads)),
    )
    llm.generate("Hello", vllm.SamplingParams(max_tokens=1), use_tqdm=False)
    report_cold_start(plan)
    report("versions", {"vllm": vllm.__version__})
    report_workloads(plan, partial(_run, llm))


def _run(llm: vllm.LLM, workload: Workload, jobs: list[Job]) -> list[Trace]:
    return (_run_beams if workload.uses_beams else _run_sampling)(llm, workload, jobs)


def _run_beams(llm: vllm.LLM, workload: Workload, jobs: list[Job]) -> list[Trace]:
    length = jobs[0]["sampling_params"]["max_tokens"]
    outputs = llm.beam_search(
        [{"prompt_token_ids": job["prompt"]} for job in jobs],
        BeamSearchParams(workload.width, length, ignore_eos=True),
        concurrency_limit=workload.concurrency,
    )
    return [Trace(tokens=len(output.sequences) * length) for output in outputs]


def _run_sampling(llm: vllm.LLM, workload: Workload, jobs: list[Job]) -> list[Trace]:
    engine, waiting, running = llm.llm_engine, deque(jobs), 0
    kind = RequestOutputKind.DELTA if workload.stream else RequestOutputKind.FINAL_ONLY
    traces: dict[str, Trace] = {}
    while waiting or running:
        while waiting and running < workload.concurrency:
            job, name = waiting.popleft(), uuid.uuid4().hex
            traces[name] = Trace()
            params = vllm.SamplingParams(**job["sampling_params"], output_kind=kind)
            engine.add_request(name, {"prompt_token_ids": job["prompt"]}, params)
            running += 1
        for output in engine.step():
            trace = traces[output.request_id]
            trace.chunk_arrived()
            trace.tokens += sum(len(choice.token_ids) for choice in output.outputs)
            running -= output.finished
    return list(traces.values())


if __name__ == "__main__":
    main(Plan.from_arguments())
