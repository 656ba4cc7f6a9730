"""python -m benchmarks.card SHAPE"""

import sys
import time

from benchmarks.card.options import read_options
from benchmarks.offline import use_site_pack

if __name__ == "__main__":
    began, options = time.monotonic(), read_options()
    use_site_pack(options.work / "site")

    from benchmarks.card.call import run_call

    sys.exit(run_call(options, began))
