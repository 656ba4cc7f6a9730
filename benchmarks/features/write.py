"""The child process that writes a feature's files beside a model's folder."""

import sys
from pathlib import Path

from benchmarks.features import FEATURES

if __name__ == "__main__":
    FEATURES[sys.argv[1]](Path(sys.argv[2])).write_whole()
