"""Prints counts of the kernels' work on the virtual GPU. They are not times.

VGPU_ARCH=90 scripts/gpu -m benchmarks.counts [COMMIT] [--only GROUP ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.counts.commits import export
from benchmarks.counts.groups import GROUPS
from tests.virtual_gpu import is_virtual


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit", nargs="?", help="by default, the working tree")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    arguments = parser.parse_args()
    if not is_virtual():
        sys.exit("Only the virtual GPU counts work: run this with VGPU_ARCH=90 scripts/gpu.")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.commit:
            assert "prong" not in sys.modules, "the working tree's product is already imported"
            export(arguments.commit, Path(scratch))
            sys.path.insert(0, scratch)
        for group in arguments.only:
            for name, count in GROUPS[group]():
                print(f"{group:10}{count:>10,}  {name}", flush=True)


if __name__ == "__main__":
    main()
