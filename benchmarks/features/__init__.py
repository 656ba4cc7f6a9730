"""What is timed on files of its own, beyond the model: adapters, a vision model, a drafter."""

from pathlib import Path

from benchmarks.features.drafts import Drafts
from benchmarks.features.feature import Feature
from benchmarks.features.images import Images
from benchmarks.features.lora import Lora
from benchmarks.protocol import Plan

FEATURES: dict[str, type[Feature]] = {kind.name: kind for kind in (Drafts, Lora, Images)}


def feature_of(plan: Plan) -> Feature:
    return FEATURES[plan.feature](Path(plan.model))
