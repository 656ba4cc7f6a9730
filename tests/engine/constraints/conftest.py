import pytest

from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.text.tokenizer import Tokenizer
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer


@pytest.fixture(scope="session", params=[write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    """For a model wider than the vocabulary, by an amount that leaves a mask word part full."""
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")), 550)


@pytest.fixture
def compiler(tokenizer):
    return StructureCompiler(tokenizer, tokenizer.eos_ids)
