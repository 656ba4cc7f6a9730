"""The templates that models really ship, read from the trl package."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from prong.chat_formats import detect_format
from tests.chat_formats.families import assistant, make_tokenizer

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl: run scripts/setup", allow_module_level=True)
FOLDER = Path(TRL.origin).parent / "chat_templates"


def source_of(name):
    return '{% set bos_token = "" %}' + (FOLDER / f"{name}.jinja").read_text()


@cache
def load(name):
    tokenizer = make_tokenizer(source_of(name))
    return tokenizer, detect_format(tokenizer)


def prompt_of(name, messages, tools=None, **variables):
    tokenizer, chat_format = load(name)
    shaped = chat_format.template_messages(messages, tools)
    return tokenizer.render_chat(shaped, tools=tools, **variables)


def unrepaired(name, messages, tools=None):
    """What transformers alone makes of a chat."""
    [prompt], _ = render_jinja_template(
        [messages],
        tools,
        chat_template=source_of(name),
        add_generation_prompt=True,
        eos_token="<|im_end|>",
    )
    return prompt


def chat(shape):
    """A message for each letter: `c` calls, `C` speaks and calls twice, and `e` says nothing."""
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    messages, results = [], 0
    for at, letter in enumerate(shape):
        word = f"word{at}x"
        if letter in "cC":
            keys = "pq" if letter == "C" else "p"
            calls = [("lookup", {"key": f"word{at}{key}"}) for key in keys]
            messages.append(assistant(word * (letter == "C"), "Hm.", calls))
            results = 0
        elif letter == "e":
            messages.append({"role": "assistant", "content": ""})
        elif letter == "t":
            messages.append({"role": "tool", "tool_call_id": f"call_{results}", "content": word})
            results += 1
        else:
            messages.append({"role": roles[letter], "content": word})
    return messages
