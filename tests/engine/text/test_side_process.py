"""The tokenizer as a worker has it: with transformers in another process."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from prong.engine.errors import RequestError, StartupError
from prong.engine.text.side_process import ProcessDiedError, SideProcess
from prong.engine.text.tokenizer import Tokenizer
from tests.engine.text.test_tokenizer import CHAT, edit_json
from tests.support.tokenizers import SENTENCES, encode_chat, write_byte_level_tokenizer


def test_ids_and_chats_equal_transformers_with_no_torch(pair, process):
    reference = pair[1]
    ours = Tokenizer(Path(reference.name_or_path), len(reference), process=process)
    assert [ours.encode(text) for text in SENTENCES] == reference(SENTENCES)["input_ids"]
    chats = [[*CHAT[:2], {"role": "user", "content": text * 200}] for text in SENTENCES]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda chat: encode_chat(ours, chat, enable_thinking=True), chats))
    assert found == reference.apply_chat_template(
        chats, add_generation_prompt=True, enable_thinking=True, return_dict=False
    )
    assert process.call(eval, "__import__('sys').modules['torch']") is None


def test_errors_cross_whole_and_templates_stay_sandboxed(tmp_path, process):
    with pytest.raises(StartupError, match="No usable tokenizer"):
        Tokenizer(tmp_path, 512, process=process)
    folder = write_byte_level_tokenizer(tmp_path)
    ours = Tokenizer(folder, 512, "{{ messages.append(1) }}", process=process)
    with pytest.raises(RequestError, match=r"^messages: .*SecurityError") as caught:
        ours.render_chat(CHAT)
    assert caught.value.field == "messages"
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(RequestError, match="nested too deeply"):
        ours.render_chat(CHAT, extra=nested)


@pytest.mark.parametrize(
    "escape",
    [
        "{{ messages.__class__.__base__.__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ '{0.__class__.__base__}'.format(messages) }}",
        "{% include 'tokenizer.json' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_a_template_reaches_neither_python_nor_files(tmp_path, process, escape):
    ours = Tokenizer(write_byte_level_tokenizer(tmp_path), 512, escape, process=process)
    with pytest.raises(RequestError, match="chat template failed"):
        ours.render_chat(CHAT)


def test_an_endless_template_fails_its_own_chat_alone(tmp_path, process, monkeypatch):
    # One operation that never lets go of the GIL, so that no other chat can be rendered.
    template = "{{ 9 ** (power or 1) > 0 }}"
    ours = Tokenizer(write_byte_level_tokenizer(tmp_path), 512, template, process=process)
    child = psutil.Process(process.call(os.getpid))
    idle_s, call = child.cpu_times().user, process.call

    def hasty(*arguments, limit_s):
        return call(*arguments, limit_s=1.5 if arguments[-1] else 60)

    monkeypatch.setattr(process, "call", hasty)
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(ours.render_chat, CHAT, power=10**8)
        with suppress(psutil.NoSuchProcess):
            while child.cpu_times().user < idle_s + 0.05:
                time.sleep(0.01)
        assert ours.render_chat(CHAT) == "True"
        assert "took over" in str(endless.exception())


def test_a_death_fails_one_call_and_the_next_starts_again(tmp_path, process):
    ours = Tokenizer(write_byte_level_tokenizer(tmp_path), 512, process=process)
    expected = encode_chat(ours, CHAT)
    with pytest.raises(ProcessDiedError):
        process.call(exec, "import os; os._exit(1)")
    assert encode_chat(ours, CHAT) == expected


def test_a_call_that_never_ends_holds_up_neither_others_nor_closing():
    side = SideProcess(tuple, [])
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(side.call, exec, "import sys, time; sys.began = 1; time.sleep(1e6)")
        while not side.call(eval, "hasattr(__import__('sys'), 'began')"):
            pass
        side.close()
        assert isinstance(endless.exception(), ProcessDiedError)
    with pytest.raises(ProcessDiedError):
        side.call(abs, -1)


def test_it_ends_when_its_parent_is_killed():
    script = (
        "import os; from prong.engine.text.side_process import SideProcess;"
        "side = SideProcess(tuple, []); side.call(abs, 1); os.kill(os.getpid(), 9)"
    )
    # This returns only when every process that shares the pipe has gone.
    run = subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, timeout=60)
    assert (run.returncode, run.stderr) == (-9, b"")


def test_a_repository_that_transformers_knows_by_name_keeps_its_own_pipeline(tmp_path):
    folder = write_byte_level_tokenizer(tmp_path)
    settings = folder / "tokenizer_config.json"
    edit_json(settings, tokenizer_class="LlamaTokenizerFast", auto_map={})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    ours = Tokenizer(folder, 600, name="deepseek-ai/DeepSeek-R1-Distill-Llama-8B")
    saved = Backend.from_file(str(folder / "tokenizer.json"))
    assert ours.encode(SENTENCES[0]) == saved.encode(SENTENCES[0]).ids


def test_special_tokens_are_split_if_the_tokenizer_says_so(tmp_path):
    folder = write_byte_level_tokenizer(tmp_path)
    edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
    expected = AutoTokenizer.from_pretrained(folder).encode("<|im_end|>")
    assert len(expected) > 1
    assert Tokenizer(folder, 512).encode("<|im_end|>") == expected
