"""Times Prong and vLLM on one model shape, beside the hardware's floor.

Prints the results as JSON, and writes them with a markdown table and a chart.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import children
from benchmarks.acceptance import add_acceptance
from benchmarks.features import FEATURES
from benchmarks.features.feature import TIMERS, Feature
from benchmarks.features.report import feature_tables
from benchmarks.floor import floors
from benchmarks.protocol import Figures, Plan, as_json
from benchmarks.report import markdown, write_report
from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS


def main() -> None:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        results = _measure(arguments, Path(scratch))
    print(_page(results), file=sys.stderr)
    sys.stdout.buffer.write(as_json(results))
    sys.exit(any("error" in results.get(system, ()) for system in ("prong", "vllm")))


def _measure(arguments: argparse.Namespace, scratch: Path) -> Figures:
    model = (arguments.models or scratch).resolve() / arguments.shape
    if not children.is_written(model):
        children.run_module("benchmarks.synthetic_model", arguments.shape, model)
    sizes = {name: getattr(arguments, name) for name in ("seed", "scale", "repeats")}
    plan = Plan(str(model), arguments.only, **sizes)

    hardware = children.measure("benchmarks.hardware", plan)
    if "error" in hardware:
        sys.exit(hardware["error"])
    machine, floor = hardware["machine"], floors(plan, SHAPES[arguments.shape], hardware)
    results = {"shape": arguments.shape, **sizes, "machine": machine, "floor": floor}
    results["acceptance"] = arguments.acceptance
    features = [FEATURES[name](model) for name in arguments.features]

    def measure(system: str, module: str, site: Path | None, variables: dict[str, str]) -> None:
        results[system] = children.measure(module, plan, site, **variables)
        for feature in features:
            results[system] |= _measure_feature(feature, system, plan, site, variables)
        # Written now, so that a run cut short in vLLM's minutes still leaves Prong's figures.
        write_report(results, _page(results), arguments.out)

    variables = children.prepare_prong(plan, scratch, machine["capability"])
    measure("prong", "benchmarks.ours", None, variables)
    if arguments.vllm or (children.has_vllm() and not arguments.no_vllm):
        variables = children.vllm_variables(scratch, arguments.vllm)
        measure("vllm", "benchmarks.vllm_peer", arguments.vllm, variables)
    return results


def _measure_feature(
    feature: Feature, system: str, plain: Plan, site: Path | None, variables: dict[str, str]
) -> Figures:
    if reason := feature.absent(system):
        print(f"{feature.name} is not timed on {system}: {reason}", file=sys.stderr)
        return {}
    plan = feature.plan(plain, feature.workloads(system))
    return children.measure(TIMERS[system], plan, site, **variables)


def _page(results: Figures) -> str:
    return markdown(results, feature_tables(results))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("shape", choices=SHAPES)
    add(
        "--only",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="WORKLOAD",
        help="any of %(choices)s",
    )
    add(
        "--features",
        nargs="+",
        choices=FEATURES,
        default=[],
        metavar="FEATURE",
        help="also time any of %(choices)s",
    )
    add_acceptance(parser)
    add("--seed", type=int, default=0, help="any but 0 moves every size by up to 30%%")
    add("--scale", type=float, default=1.0, help="multiplies jobs, lengths and widths")
    add("--repeats", type=int, default=2, help="runs of each workload (%(default)s)")
    add("--models", type=Path, metavar="FOLDER", help="keep the model here, for later runs")
    add(
        "--out",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="FOLDER",
        help="default: %(default)s",
    )
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--vllm", type=Path, metavar="SITE", help="a folder that holds vLLM")
    peer.add_argument("--no-vllm", action="store_true", help="leave out an installed vLLM")
    arguments = parser.parse_args()
    if not 0 < arguments.scale < math.inf or arguments.repeats < 1:
        parser.error("--scale and --repeats should be above 0")
    if arguments.vllm and not (arguments.vllm / "vllm").is_dir():
        parser.error(f"--vllm: {arguments.vllm} should be a folder with the vllm package in it")
    return arguments


if __name__ == "__main__":
    main()
