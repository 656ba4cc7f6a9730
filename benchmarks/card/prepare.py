"""The child process that writes the model, compiles its kernels and unpacks vLLM, all at once."""

import shutil
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orjson

from benchmarks import children, offline
from benchmarks.protocol import announce, report
from benchmarks.shapes import SHAPES, Shape
from benchmarks.synthetic_model import write_config, write_model


def main(
    units: list[str], shape: str, model: str, cache: str, capability: int, vllm: str | None
) -> None:
    config = Path(f"{model}-config")
    write_config(SHAPES[shape], config)
    tasks: dict[str, Callable[[], object]] = {
        "model": lambda: _write_once(SHAPES[shape], Path(model)),
        "bytecode": children.compile_bytecode,
        "kernels": lambda: children.precompile(config, cache, capability),
        "vllm": lambda: offline.unpack(offline.VLLM_PACK, Path(str(vllm))),
    }

    def attempt(unit: str) -> None:
        announce(unit)
        try:
            tasks[unit]()
        except Exception as error:
            traceback.print_exc()
            report(unit, {"problem": f"raised {type(error).__name__}"})
        else:
            report(unit, {})

    with ThreadPoolExecutor(len(units)) as pool:
        pool.map(attempt, units)


def _write_once(shape: Shape, folder: Path) -> None:
    if children.is_written(folder):
        return
    shutil.rmtree(folder, ignore_errors=True)
    free = shutil.disk_usage(folder.parent).free
    if shape.file_bytes > free:
        raise OSError(
            f"the model takes {shape.file_bytes / 1e9:.0f} GB, and its disk has {free / 1e9:.0f} "
            "free: name a folder on another with --work"
        )
    write_model(shape, folder)


if __name__ == "__main__":
    main(**orjson.loads(sys.argv[1]))
