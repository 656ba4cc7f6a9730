"""The child process that shares out each workload's time on the card among the kernels."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.client import Client
from benchmarks.protocol import VIRTUAL_GPU, Figures, Plan, announce, report

_COPIES = ("gpu_memcpy", "gpu_memset")
_MOST_GRIDS = 30


def main(plan: Plan) -> None:
    with Client(model=plan.model, speculation=False) as client:
        client.run([{"prompt": "Hello", "max_tokens": 1}])
        for name, workload in plan.workloads().items():
            announce(name)
            # One wave of jobs, since a trace takes 600 bytes a launch.
            jobs = workload.inputs(name)[: workload.concurrency]
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                client.run(jobs)
                torch.cuda.synchronize()
            with tempfile.NamedTemporaryFile(suffix=".json") as trace:
                profiler.export_chrome_trace(trace.name)
                # The profiler does not escape all that it writes.
                text = Path(trace.name).read_text("utf-8", "replace")
            figures = shares(json.loads(text, strict=False)["traceEvents"])
            if not figures["kernels"] and torch.cuda.get_device_name() != VIRTUAL_GPU:
                figures["skipped"] = "the profiler saw no kernel: CUPTI may be barred here"
            report(name, figures)


def shares(events: list[Figures]) -> Figures:
    """Milliseconds by kernel, and by kernel and grid, from the events of a Chrome trace.

    Under dependent launch a kernel starts early and waits, so each counts only from the end of the
    one before. Time with nothing on the card is `idle`.
    """
    work = [event for event in events if event.get("cat") in ("kernel", *_COPIES)]
    work.sort(key=lambda event: event["ts"])
    kernels: dict[str, float] = {}
    grids: dict[str, float] = {}
    launches: Counter[str] = Counter()
    idle, busy_until = 0.0, work[0]["ts"] if work else math.inf
    for event in work:
        start, end = max(event["ts"], busy_until), max(event["ts"] + event["dur"], busy_until)
        idle += (start - busy_until) / 1000
        busy_until, name = end, _name(event)
        grid = f"{name} {event.get('args', {}).get('grid', '')}".strip()
        for totals, key in ((kernels, name), (grids, grid)):
            totals[key] = totals.get(key, 0) + (end - start) / 1000
        launches[grid] += 1
    heaviest = sorted(grids, key=grids.__getitem__, reverse=True)[:_MOST_GRIDS]
    by_grid = {grid: {"ms": grids[grid], "launches": launches[grid]} for grid in heaviest}
    return {"kernels": kernels, "idle": idle, "grids": by_grid}


def _name(event: Figures) -> str:
    if event["cat"] in _COPIES:
        return "copies"
    # torch's own kernels have C++ signatures for names.
    return event["name"] if event["name"].isidentifier() else "torch"


if __name__ == "__main__":
    main(Plan.from_arguments())
