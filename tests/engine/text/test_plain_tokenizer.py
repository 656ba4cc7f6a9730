"""Whichever way a worker reads a tokenizer, it gets what transformers would give."""

import json
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from benchmarks.synthetic_model import write_tokenizer
from prong.engine.errors import StartupError
from prong.engine.text import plain_tokenizer
from prong.engine.text.long_text import WINDOW_CHARS
from prong.engine.text.plain_tokenizer import read_plain_tokenizer
from prong.engine.text.side_process import SideProcess
from prong.engine.text.tokenizer import Tokenizer
from tests.engine.text.test_tokenizer import CHAT, edit_json
from tests.support.tokenizers import (
    SENTENCES,
    write_byte_level_tokenizer,
    write_sentencepiece_tokenizer,
)

EOS = "<|endoftext|>"
TEXTS = [*SENTENCES, "", "abc ab a", f"e\u0301 {EOS} <|im_end|> <new> <s> 1234 I'M"]
LONG_TEXT = "abc de f. " * (WINDOW_CHARS // 9)
TEMPLATE = (
    "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token }}|{{ image_token }}|"
    "{% for message in messages %}{{ message | tojson }}{% endfor %}"
)
FLAGS = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
NEW = {"content": "<new>", "special": True, **FLAGS}
# Each is a file, and new values for its fields.
EDITS = [
    *(("config.json", {"model_type": name}) for name in ("qwen2", "qwen3_5", "llama", "phi3")),
    *(
        ("tokenizer_config.json", edit)
        for edit in (
            {"tokenizer_class": "Qwen2Tokenizer"},
            {"tokenizer_class": "LlamaTokenizer"},
            {"tokenizer_class": "TokenizersBackend"},
            {"add_bos_token": True, "bos_token": EOS},
            {"add_eos_token": True},
            {"add_prefix_space": True},
            {"split_special_tokens": True},
            {"pad_token": "<new>"},
            {"eos_token": "a"},
            {"unk_token": None},
            {"image_token": EOS},
            {"extra_special_tokens": {"image_token": EOS}},
            {"extra_special_tokens": {}},
            {"additional_special_tokens": ["<new>"]},
            {"additional_special_tokens": [EOS]},
            {"added_tokens_decoder": {"512": NEW}},
            {"added_tokens_decoder": {"0": NEW | {"content": EOS}}},
            {"added_tokens_decoder": {"0": NEW | {"content": EOS, "lstrip": True}}},
            {"chat_template": [{"name": "default", "template": TEMPLATE}]},
        )
    ),
    ("special_tokens_map.json", {"bos_token": EOS}),
    ("added_tokens.json", {"<new>": 512}),
    ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    ("tokenizer.json", {"normalizer": None}),
    ("tokenizer.json", {"post_processor": None}),
    ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}),
    (
        "tokenizer.json",
        {"truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0}},
    ),
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A folder of each kind, all of which can be read plainly."""
    qwen, byte_level, sentencepiece = (tmp_path_factory.mktemp("plain") for _ in range(3))
    write_tokenizer(512, qwen)
    (qwen / "chat_template.jinja").write_text(TEMPLATE)
    write_byte_level_tokenizer(byte_level)
    write_sentencepiece_tokenizer(sentencepiece)
    for folder, family in ((qwen, "qwen3"), (byte_level, "llama"), (sentencepiece, "mistral")):
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings.pop("auto_map", None)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return qwen, byte_level, sentencepiece


def assert_equals_transformers(folder, side):
    reference = AutoTokenizer.from_pretrained(folder)
    reference.backend_tokenizer.no_truncation()
    ours = Tokenizer(folder, 600, process=side)
    assert [ours.encode(text, framed=False) for text in TEXTS] == [
        reference.encode(text, add_special_tokens=False) for text in TEXTS
    ]
    assert ours.encode("abc") == reference.encode("abc")
    assert ours.encode(LONG_TEXT) == reference.encode(LONG_TEXT)
    assert ours.eos_ids == {reference.eos_token_id}
    added = reference.added_tokens_decoder
    assert ours.special_ids == {at for at, token in added.items() if token.special}
    assert ours.render_chat(CHAT) == reference.apply_chat_template(CHAT, tokenize=False)


def test_each_listed_class_and_family_is_read_plainly(originals, tmp_path, process):
    for name, families in plain_tokenizer._FAMILIES.items():
        for family in families:
            original = originals[0 if name == "Qwen2Tokenizer" else 1]
            folder = shutil.copytree(original, tmp_path / name / family)
            edit_json(folder / "config.json", model_type=family)
            edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
            assert read_plain_tokenizer(folder)
            assert_equals_transformers(folder, process)


def test_edited_folders_that_are_read_plainly(originals, tmp_path, process):
    pick = random.Random(0)
    cases = [(original, [edit]) for original in originals for edit in EDITS]
    cases += [(pick.choice(originals), pick.sample(EDITS, 2)) for _ in range(100)]
    plain = 0
    for at, (original, edits) in enumerate(cases):
        folder = shutil.copytree(original, tmp_path / str(at))
        for name, fields in edits:
            if not (folder / name).exists():
                (folder / name).write_text("{}")
            edit_json(folder / name, **fields)
        if read_plain_tokenizer(folder):
            plain += 1
            assert_equals_transformers(folder, process)
    assert 20 < plain < len(cases) / 2


def test_only_a_chat_waits_for_transformers(originals):
    with ThreadPoolExecutor(1) as pool:
        # A process that never gets as far as a call.
        stuck = SideProcess(signal.pause, [])
        ours = Tokenizer(originals[0], 512, process=stuck)
        chat = pool.submit(ours.render_chat, CHAT)
        assert ours.decode(ours.encode(SENTENCES[0])) == SENTENCES[0]
        assert not chat.done()
        ours.close()
        assert "process ended" in str(chat.exception())


def test_the_operators_template_is_still_checked_at_the_start(originals, process):
    with pytest.raises(StartupError, match="does not compile"):
        Tokenizer(originals[0], 512, "{% for %}", process=process)
    ours = Tokenizer(originals[0], 512, "{{ eos_token }}", process=process)
    assert (ours.chat_template, ours.render_chat(CHAT)) == ("{{ eos_token }}", EOS)


def test_a_damaged_file_is_left_for_transformers_to_refuse(originals, tmp_path, process):
    folder = shutil.copytree(originals[0], tmp_path / "damaged")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="No usable tokenizer"):
        Tokenizer(folder, 512, process=process)
