from collections import namedtuple
from enum import Enum

BeamSearchParams = namedtuple("BeamSearchParams", "beam_width max_tokens ignore_eos")
RequestOutputKind = Enum("RequestOutputKind", "DELTA FINAL_ONLY")
