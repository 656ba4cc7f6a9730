"""The features' results as markdown."""

from pathlib import Path

from benchmarks.features import FEATURES
from benchmarks.features.feature import TIMERS
from benchmarks.protocol import Figures
from benchmarks.report import figure, has_clock, token_table


def feature_tables(results: Figures) -> list[str]:
    """A part for each feature that either system was timed on."""
    blocks = []
    for name, kind in FEATURES.items():
        feature = kind(Path(results["shape"]))
        names = feature.workloads("prong")
        if any(figure(results, system, each) for system in TIMERS for each in names):
            tables = (
                feature.tables(results) if has_clock(results) else [token_table(results, names)]
            )
            blocks += [f"### `{name}`", *tables]
    return blocks
