import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from prong.engine.text.tokenizer import Tokenizer, start_transformers
from tests.support.models import SMOL
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

WRITERS = {"byte_level": write_byte_level_tokenizer, "sentencepiece": write_sentencepiece_tokenizer}


@pytest.fixture(scope="session", params=[*WRITERS, "smol"])
def pair(request, tmp_path_factory):
    """Our tokenizer, for a model a little wider than its vocabulary, and transformers'."""
    if request.param == "smol":
        folder = Path(snapshot_download(SMOL, allow_patterns=["*token*.json", "config.json"]))
    else:
        folder = WRITERS[request.param](tmp_path_factory.mktemp(request.param))
    reference = AutoTokenizer.from_pretrained(folder)
    return Tokenizer(folder, len(reference) + 5), reference


@pytest.fixture(scope="module")
def process():
    """transformers' side process, as a worker has it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "transformers")
        started = start_transformers()
    yield started
    started.close()
