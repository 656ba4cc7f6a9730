"""The child process that times vLLM's engine alone, with no HTTP and no queue: its best case."""

import uuid
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import vllm
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams
from vllm.sampling_params import BeamSearchParams, RequestOutputKind

from benchmarks.protocol import Outcome, Plan, Trace, report, report_cold_start, report_workloads
from benchmarks.workloads import Job, Workload

VERSIONS = {"vllm": vllm.__version__}


def main(plan: Plan) -> None:
    peer = Peer(plan.model, plan.workloads().values(), {})
    report_cold_start(plan)
    report("versions", VERSIONS)
    report_workloads(plan, peer.run)


class Peer:
    """vLLM, once it has given a token. `adapters` has the folder of each that a job may name."""

    def __init__(
        self,
        model: str,
        workloads: Collection[Workload],
        adapters: Mapping[str, str],
        **settings: Any,
    ) -> None:
        longest = max(each.prompt_tokens[1] + each.output_tokens[1] for each in workloads)
        self._llm = vllm.LLM(
            model,
            max_model_len=max(16384, longest),
            # Its beam search asks for twice the width.
            max_logprobs=max(256, *(2 * workload.width for workload in workloads)),
            **settings,
        )
        self._adapters = {
            name: LoRARequest(name, number, folder)
            for number, (name, folder) in enumerate(adapters.items(), 1)
        }
        self._llm.generate("Hello", vllm.SamplingParams(max_tokens=1), use_tqdm=False)

    def run(self, workload: Workload, jobs: list[Job]) -> Outcome:
        return (self._run_beams if workload.uses_beams else self._run_sampling)(workload, jobs)

    def _run_beams(self, workload: Workload, jobs: list[Job]) -> Outcome:
        length = jobs[0]["sampling_params"]["max_tokens"]
        outputs = self._llm.beam_search(
            [self._prompt(job) for job in jobs],
            BeamSearchParams(workload.width, length, ignore_eos=True),
            concurrency_limit=workload.concurrency,
        )
        return Outcome([Trace(tokens=len(output.sequences) * length) for output in outputs])

    def _run_sampling(self, workload: Workload, jobs: list[Job]) -> Outcome:
        engine, waiting, running, accepted = self._llm.llm_engine, deque(jobs), 0, 0
        kind = RequestOutputKind.DELTA if workload.stream else RequestOutputKind.FINAL_ONLY
        traces: dict[str, Trace] = {}
        while waiting or running:
            while waiting and running < workload.concurrency:
                job, name = waiting.popleft(), uuid.uuid4().hex
                traces[name] = Trace()
                params = vllm.SamplingParams(**job["sampling_params"], output_kind=kind)
                adapter = self._adapters[job["model"]] if "model" in job else None
                engine.add_request(name, self._prompt(job), params, lora_request=adapter)
                running += 1
            for output in engine.step():
                trace = traces[output.request_id]
                trace.chunk_arrived()
                tokens = sum(len(choice.token_ids) for choice in output.outputs)
                trace.tokens += tokens
                # A stream has an output for each step. Its own counts would need slower logging.
                accepted += tokens - len(output.outputs) if workload.stream else 0
                running -= output.finished
        return Outcome(list(traces.values()), accepted)

    def _prompt(self, job: Job) -> Any:
        if "prompt" in job:
            return {"prompt_token_ids": job["prompt"]}
        # As `LLM.chat` does. This decodes the photos, while the engine's own process goes on.
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
        _, [prompt] = self._llm.renderer.render_chat([job["messages"]], params)
        return prompt


if __name__ == "__main__":
    main(Plan.from_arguments())
