import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from prong.engine.checkpoint.hub import fetch_tokenizer
from prong.engine.config import EngineConfig
from prong.engine.errors import RequestError, StartupError
from prong.engine.text.tokenizer import Tokenizer
from tests.support.tokenizers import (
    SENTENCES,
    encode_chat,
    write_byte_level_tokenizer,
    write_letter_tokenizer,
    write_sentencepiece_tokenizer,
)

CHAT = [
    {"role": "user", "content": "Name a colour 🙂"},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": " Another"},
]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_ids_equal_transformers(pair):
    ours, reference = pair
    for text in [*SENTENCES, "", "  two spaces", f"a{reference.eos_token}b"]:
        assert ours.encode(text) == reference.encode(text)
        assert ours.encode(text, framed=False) == reference.encode(text, add_special_tokens=False)
        assert ours.decode(ours.encode(text)) == reference.decode(reference.encode(text))
        assert len(text) <= ours.max_token_chars * len(ours.encode(text))
    assert ours.eos_ids == {reference.eos_token_id}
    assert ours.special_ids >= set(reference.all_special_ids)


def test_every_token_reads_as_transformers_decodes_it(pair):
    ours, reference = pair
    [letter] = ours.encode_verbatim(["a"], "test")[0]
    expected = reference.backend_tokenizer.decode_batch(
        [[letter, token_id] for token_id in range(ours.vocab_size)], skip_special_tokens=False
    )
    assert ["a" + ours.token_text(token_id) for token_id in range(ours.vocab_size)] == expected
    assert ours.token_bytes(ours.vocab_size - 1) == b""


def test_chats_equal_transformers_from_many_threads(pair):
    ours, reference = pair
    options = {"add_generation_prompt": True, "enable_thinking": True, "return_dict": False}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: encode_chat(ours, CHAT, enable_thinking=True), range(20)))
    assert found == [reference.apply_chat_template(CHAT, **options)] * 20
    assert ours.render_chat(CHAT, enable_thinking=True) == reference.apply_chat_template(
        CHAT, tokenize=False, **options
    )


def test_verbatim_ids_spell_the_text_with_no_special_token(pair):
    ours, reference = pair
    texts = [*SENTENCES, "dog", " dog", "  dog", f"a {reference.eos_token} b", "e\u0301"]
    for text, ids in zip(texts, ours.encode_verbatim(texts, "test"), strict=True):
        assert b"".join(map(ours.token_bytes, ids)) == text.encode()
        assert ours.special_ids.isdisjoint(ids)


def test_spellings_have_and_lack_a_leading_space(pair):
    ours, reference = pair
    for word in ("dog", " dog"):
        spelled = {b"".join(map(ours.token_bytes, ids)) for ids in ours.spellings(word)}
        assert spelled == {b"dog", b" dog"}
    assert (reference.eos_token_id,) in ours.spellings(reference.eos_token)
    assert ours.spellings("") == []


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "LlamaTokenizer"])
def test_sentencepiece_has_one_bos_and_a_space_only_when_read(tmp_path, tokenizer_class):
    write_sentencepiece_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=tokenizer_class, auto_map={})
    ours = Tokenizer(tmp_path, 512)
    assert ours.encode("the dog") == AutoTokenizer.from_pretrained(tmp_path).encode("the dog")
    assert ours.encode("the dog").count(1) == ours.encode("<s>the dog").count(1) == 1
    assert ours.token_bytes(ours.encode("the", framed=False)[0]) == b" the"
    assert b"".join(map(ours.token_bytes, ours.encode_verbatim(["the"], "test")[0])) == b"the"


def test_added_tokens_keep_their_ids_in_verbatim_text(tmp_path):
    reference = AutoTokenizer.from_pretrained(write_byte_level_tokenizer(tmp_path))
    reference.add_tokens(["<|pad|>"], special_tokens=True)
    reference.add_tokens(["<think>"])
    reference.save_pretrained(tmp_path)
    ours = Tokenizer(tmp_path, len(reference))
    assert ours.encode_verbatim(["a<think>"], "test") == [reference.encode("a<think>")]


def test_saved_truncation_is_ignored(tmp_path):
    expected = Tokenizer(write_byte_level_tokenizer(tmp_path), 512).encode(SENTENCES[0])
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation)
    assert Tokenizer(tmp_path, 512).encode(SENTENCES[0]) == expected


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "truncation", "tokenizer_kwargs", "messages", "self"]
)
def test_template_variables_cannot_reach_parameters(pair, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: {name} "):
        encode_chat(pair[0], CHAT, **{name: "{{ 1 }}"})


def test_template_failures_keep_the_users_text_out(tmp_path):
    template = (
        "{% if tools %}{{ tools[0].name }}"
        "{% elif messages | length > 1 %}{{ raise_exception('One message only') }}"
        "{% else %}{{ raise_exception('Bad: ' + messages[0].content) }}{% endif %}"
    )
    ours = Tokenizer(write_byte_level_tokenizer(tmp_path), 512, template)
    assert ours.chat_template == template
    assert ours.render_chat(CHAT, tools=[{"name": "lookup"}]) == "lookup"
    with pytest.raises(RequestError, match=r"messages: .*One message only"):
        encode_chat(ours, CHAT)
    with pytest.raises(RequestError, match="messages: ") as caught:
        encode_chat(ours, CHAT[:1])
    assert "colour" not in str(caught.value)


def test_only_the_operators_template_may_leave_messages_out(tmp_path):
    folder, template = write_byte_level_tokenizer(tmp_path), "{{ messages[-1].content }}"
    assert Tokenizer(folder, 512, template).render_chat(CHAT) == " Another"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(RequestError, match="leaves out a message with the role assistant"):
        Tokenizer(folder, 512).render_chat(CHAT)


def test_a_template_in_chat_template_json(tmp_path):
    folder = write_byte_level_tokenizer(tmp_path)
    path, own = folder / "chat_template.json", Tokenizer(folder, 512).chat_template
    path.write_text(json.dumps({"chat_template": "{{ messages[0].content }}é"}), "utf-8-sig")
    assert Tokenizer(folder, 512).chat_template == own
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert Tokenizer(folder, 512).render_chat(CHAT[2:]) == " Anotheré"
    path.write_text("{")
    with pytest.raises(StartupError, match=r"chat_template\.json is not a JSON object"):
        Tokenizer(folder, 512)
    assert Tokenizer(folder, 512, own).chat_template == own


@pytest.mark.parametrize("template_file", ["chat_template.json", "tokenizer_config.json"])
def test_a_tokenizer_in_tekken_json(tmp_path, template_file):
    special = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi"]
    tekken = {
        "config": {
            "pattern": r"\w+|\W",
            "default_vocab_size": 265,
            "default_num_special_tokens": 8,
        },
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": at, "token_str": text} for at, text in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    template = "{{ bos_token }}[INST]{{ messages[0].content }}"
    (tmp_path / template_file).write_text(json.dumps({"chat_template": template}))
    ours = Tokenizer(fetch_tokenizer(EngineConfig(str(tmp_path))), 265)
    assert ours.encode("hi!") == [1, 8 + 256, 8 + ord("!")]
    assert encode_chat(ours, [{"role": "user", "content": "hi"}]) == [1, 3, 8 + 256]
    assert (ours.eos_ids, ours.special_ids) == ({2}, set(range(8)))


def test_what_the_model_cannot_read_is_refused(tmp_path):
    ours = Tokenizer(write_letter_tokenizer(tmp_path, ["a", "b", "c"]), 2)
    assert ours.eos_ids == frozenset()
    with pytest.raises(RequestError, match="no chat template"):
        encode_chat(ours, CHAT)
    with pytest.raises(RequestError, match="token id 2"):
        ours.encode("abc")
    with pytest.raises(RequestError, match="surrogate"):
        ours.encode("a\ud800")


def test_unusable_tokenizers_stop_the_start(tmp_path):
    with pytest.raises(StartupError, match="No usable tokenizer"):
        Tokenizer(tmp_path, 512)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(StartupError, match="No usable tokenizer"):
        Tokenizer(tmp_path, 512)

    folder = write_byte_level_tokenizer(tmp_path / "other")
    with pytest.raises(StartupError, match="does not compile"):
        Tokenizer(folder, 512, "{% for %}")
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    edit_json(folder / "tokenizer.json", decoder=decoder)
    with pytest.raises(StartupError, match="WordPiece"):
        Tokenizer(folder, 512)
