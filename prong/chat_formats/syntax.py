"""How each family writes its calls and its reasoning."""

from dataclasses import dataclass, replace
from typing import Literal

NAME_CHARS = r"\w.:/-"
# The keys that a call written as a JSON object may give its arguments under.
ARGUMENT_KEYS = ("arguments", "parameters")

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
# Models leave end tags out, so any of these may end a value, or change where it ends.
XML_VALUE_TAGS = (PARAMETER_END, FUNCTION_END, TOOL_CALL_END, PARAMETER, FUNCTION)
GEMMA_CALL, GEMMA_QUOTE = "call:", '<|"|>'
START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, RECIPIENT = "<|message|>", "<|end|>", "to=functions."


@dataclass(frozen=True)
class CallSyntax:
    """How one family marks and writes its tool calls."""

    # What stands between the opener and the closer.
    body: Literal["object", "array", "named", "xml", "gemma", "harmony"]
    opener: str
    closer: str = ""
    # Texts that are all found in this family's template, or in a prompt made with it.
    signs: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    # A reply may begin with a call that has no opener.
    bare: bool = False
    # The template takes back only one call in a message.
    single: bool = False
    # Ids are nine letters and digits.
    short_ids: bool = False
    # What also begins a call to a listed tool, though no grammar offers it.
    other_openers: tuple[str, ...] = ()

    @property
    def may_lead(self) -> bool:
        """Whether a reply that begins with a call, in JSON or as Python, is read as that call."""
        return self.body in ("object", "array", "named")


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers around one family's reasoning. `sign` is what shows it in a template."""

    opener: str
    closer: str
    sign: str

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def is_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer)


HERMES = CallSyntax("object", TOOL_CALL, TOOL_CALL_END, (TOOL_CALL, '"arguments"'))
QWEN_XML = CallSyntax(
    "xml", TOOL_CALL, TOOL_CALL_END, (TOOL_CALL, FUNCTION, PARAMETER), other_openers=(FUNCTION,)
)
LLAMA = CallSyntax(
    "object",
    "<|python_tag|>",
    signs=("<|start_header_id|>", '"parameters"'),
    arguments_key="parameters",
    bare=True,
    single=True,
    other_openers=(FUNCTION,),
)
MISTRAL = CallSyntax(
    "array", "[TOOL_CALLS]", signs=("[TOOL_CALLS]",), inner_markers=(CALL_ID, ARGS), short_ids=True
)
MISTRAL_NAMED = replace(MISTRAL, body="named", signs=("[TOOL_CALLS]", ARGS))
PHI = CallSyntax("array", "<|tool_call|>", "<|/tool_call|>", ("<|tool|>", "<|/tool|>"))
PHI_FUNCTOOLS = CallSyntax("object", "functools[", "]", ("functools[",))
GEMMA = CallSyntax("gemma", "<|tool_call>", "<tool_call|>", ("<|tool_call>",), (GEMMA_QUOTE,))
HARMONY = CallSyntax(
    "harmony", CHANNEL, END, (CHANNEL, MESSAGE), (START, MESSAGE, CONSTRAIN), single=True
)
# For a forced call, where the template shows tools in a syntax that is not listed here.
PLAIN_JSON = CallSyntax("object", "", bare=True, single=True)

THINK = ReasoningSyntax("<think>", "</think>", "think>")
MISTRAL_THINK = ReasoningSyntax("[THINK]", "[/THINK]", "[THINK]")
GEMMA_THOUGHT = ReasoningSyntax("<|channel>thought", "<channel|>", "<|channel>")
ANALYSIS = ReasoningSyntax(f"{CHANNEL}analysis{MESSAGE}", END, CHANNEL)

# Where the signs of several are found, the first wins.
CALL_SYNTAXES = (
    HARMONY, GEMMA, QWEN_XML, HERMES, MISTRAL_NAMED, MISTRAL, PHI_FUNCTOOLS, PHI, LLAMA,
)  # fmt: skip
REASONING_SYNTAXES = (ANALYSIS, GEMMA_THOUGHT, MISTRAL_THINK, THINK)

# vLLM's names. Of several syntaxes the template picks one, or else the last is taken.
TOOL_PARSERS = {
    "hermes": (HERMES,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "mistral": (MISTRAL_NAMED, MISTRAL),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "phi4_mini_json": (PHI_FUNCTOOLS, PHI),
    "gemma4": (GEMMA,),
    "openai": (HARMONY,),
}
REASONING_PARSERS = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "mistral": MISTRAL_THINK,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": ANALYSIS,
}
