"""Small models of each family: a vocabulary with its markers, and a template in its syntax."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers

from prong.chat_formats import CallArguments, CallStart, Content, Reasoning, detect_format
from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.text.tokenizer import Tokenizer
from tests.support.tokenizers import write_byte_level_tokenizer


def template(call, thought="", first="", between="", last="", tools="{{ tools | tojson }}"):
    """An assistant's turn lies between `assistant:` and the EOS."""
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}{{ m.role }}:"
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{{ " + repr(first) + " if loop.first else " + repr(between) + " }}" + call
        + "{{ " + repr(last) + " if loop.last }}{% endfor %}<|im_end|>{% endfor %}assistant:"
    )  # fmt: skip


THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
NEEDS_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is mapping or (v is sequence and v is not string) "
    "else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}{% endif %}<|im_end|>"
    "{% endfor %}assistant:"
)
QWEN_MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")

# A template and its markers.
FAMILIES = {
    "hermes": (
        template("<tool_call>\n{{ f | tojson }}\n</tool_call>", THINK, "\n", "\n"),
        QWEN_MARKERS,
    ),
    "xml": (template(XML_CALL, THINK, "\n\n", "\n"), QWEN_MARKERS),
    "llama": (
        "<|start_header_id|>"
        + template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        ("<|python_tag|>",),
    ),
    "mistral": (
        template(
            NEEDS_SHORT_ID + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}',
            first="[TOOL_CALLS] [",
            between=", ",
            last="]",
        ),
        ("[TOOL_CALLS]",),
    ),
    "ministral": (
        template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            "[THINK]{{ m.reasoning_content }}[/THINK]",
        ),
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    ),
    "phi": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}"
        "<|/tool|>{% endif %}<|im_end|>{% endfor %}assistant:",
        ("<|tool_call|>", "<|/tool_call|>"),
    ),
    "functools": (template("{{ f | tojson }}", first="functools[", between=", ", last="]"), ()),
    "gemma": (
        GEMMA_VALUE
        + template(
            "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "harmony": (HARMONY, ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")),
}
UNKNOWN_SYNTAX = template("{{ f.name }}({{ f.arguments }})")
MARKER_KINDS = ("special", "added", "plain")


@cache
def make_tokenizer(chat_template, markers=(), kind="special"):
    with tempfile.TemporaryDirectory() as folder:
        path = str(write_byte_level_tokenizer(folder) / "tokenizer.json")
        backend = tokenizers.Tokenizer.from_file(path)
        if kind != "plain":
            add = backend.add_special_tokens if kind == "special" else backend.add_tokens
            add(list(markers))
        backend.save(path)
        return Tokenizer(Path(folder), backend.get_vocab_size(), chat_template)


def tokenizer_of(family, kind="special"):
    return make_tokenizer(*FAMILIES[family], kind)


@cache
def format_of(family, kind="special"):
    return detect_format(tokenizer_of(family, kind), None, None)


@cache
def compiler_of(tokenizer):
    return StructureCompiler(tokenizer, tokenizer.eos_ids)


def allowed_ids(constraint):
    return np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little"))


def accepts(tokenizer, structure, text):
    constraint = compiler_of(tokenizer).compile(structure)
    for token in tokenizer.encode(text, framed=False):
        if token not in allowed_ids(constraint):
            return False
        constraint.advance(token)
    return constraint.is_complete()


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    # [name, the arguments' text]
    calls: list = field(default_factory=list)
    ids: list = field(default_factory=list, compare=False)

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def joined(events):
    reply = Reply()
    for event in events:
        match event:
            case Content(text) if text:
                reply.content += text
            case Reasoning(text) if text:
                reply.reasoning += text
            case CallStart(index, call_id, name) if index == len(reply.calls):
                reply.calls.append([name, ""])
                reply.ids.append(call_id)
            case CallArguments(index, text) if text and index == len(reply.calls) - 1:
                reply.calls[index][1] += text
            case _:
                raise AssertionError(f"empty or out of order: {event}")
    return reply


def read(chat_format, chunks, tools, tail="", forced=False, cut_off=False):
    reader = chat_format.reader(tail, tools, forced)
    return joined(
        [event for chunk in chunks for event in reader.feed(chunk)] + reader.close(cut_off)
    )


def assistant(content="", reasoning="", calls=()):
    """A message as an OpenAI client sends it back."""
    tool_calls = [
        {
            "id": f"call_{at}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for at, (name, arguments) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": content or None,
        "reasoning": reasoning or None,
        "tool_calls": tool_calls or None,
    }


def written(family, message):
    """The text that a model of the family writes for this message."""
    prompt = tokenizer_of(family).render_chat(format_of(family).template_messages([message]))
    return prompt.partition("assistant:")[2].removesuffix("<|im_end|>assistant:")
