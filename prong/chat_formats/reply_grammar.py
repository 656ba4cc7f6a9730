"""The grammar of a whole reply: reasoning, and then an answer or calls."""

from collections.abc import Callable
from dataclasses import dataclass

from prong.chat_formats import syntax as marks
from prong.chat_formats.argument_rules import ArgumentRules
from prong.chat_formats.events import SHORT_ID_CHARS
from prong.chat_formats.lark import ANY_SPACE, ANY_TEXT, SPACE, Lark, one_of, quoted, without
from prong.chat_formats.reader import ReplyReader
from prong.chat_formats.reply_values import ReplyValues
from prong.chat_formats.syntax import CallSyntax, ReasoningSyntax
from prong.chat_formats.tools import Schemas
from prong.engine.constraints.compiler import embeddable_rule, schema_rule
from prong.engine.constraints.constraint import blamed_on
from prong.engine.request import Structure

_SHORT_ID = f"/[a-zA-Z0-9]{{{SHORT_ID_CHARS}}}/"
_ID_MEMBER = rf'(", \"id\": \"" {_SHORT_ID} "\"")?'


@dataclass
class ReplyGrammar:
    """Builds the grammar that holds a reply to its tools and its `response` format."""

    lark: Lark
    syntax: CallSyntax
    reasoning: ReasoningSyntax | None
    # The tools that may be called: none, if only the response is constrained.
    schemas: Schemas
    forced: bool
    several: bool
    response: Structure | None

    def structure(self, prompt_tail: str, new_reader: Callable[[], ReplyReader]) -> Structure:
        """The grammar, for the engine. `new_reader` reads a reply, for the check of its JSON."""
        values = ReplyValues(self.schemas, self.response, new_reader)
        # Each alone at first, so that an error can say whose it is.
        for schema in values.schemas():
            with blamed_on(schema.field, schema.tool):
                schema_rule(schema.text)
        field = self.response.sent_as if self.response and not self.schemas else "tools"
        embeds_grammar = self.response is not None and self.response.kind == "grammar"
        return Structure("grammar", self._text(prompt_tail), field, values, embeds_grammar)

    def _text(self, prompt_tail: str) -> str:
        if self.syntax.body == "harmony":
            return self.lark.text(self._harmony())
        lark, reasoning = self.lark, self.reasoning
        answer = lark.rule(self._answer())
        if reasoning is None or reasoning.is_closed_after(prompt_tail):
            return lark.text(answer)
        thought = lark.until(without(ANY_TEXT, reasoning.closer), reasoning.closer)
        if reasoning.is_open_after(prompt_tail):
            return lark.text(f"{thought} {SPACE} {answer}")
        return lark.text(f"({lark.literal(reasoning.opener)} {thought} {SPACE})? {answer}")

    def _answer(self) -> str:
        if not self.schemas:
            return self._response()
        lark, syntax = self.lark, self.syntax
        calls = lark.rule(self._calls())
        options = [calls] if syntax.bare else []
        if self.forced or self.response:
            if syntax.opener:
                options.append(f"{lark.literal(syntax.opener)} {self._padding()} {calls}")
            return one_of(options if self.forced else [*options, self._response()])
        prose = self._prose()
        options.append(f"{lark.until(prose, syntax.opener)} {self._padding()} {calls}")
        return one_of([*options, lark.terminal(prose)])

    def _prose(self) -> str:
        """Any text that the reader takes for neither a call nor reasoning."""
        prose = without(ANY_TEXT, self.syntax.opener, *self.syntax.other_openers)
        if self.reasoning:
            prose += f" & ~({ANY_SPACE} {quoted(self.reasoning.opener)} {ANY_TEXT})"
        if self.syntax.may_lead:
            name = self.lark.terminal(one_of(map(quoted, self.schemas)))
            as_json = f"/[\\[{{]/ {ANY_TEXT} /[\"']/ {name} /[\"']/"
            as_python = f'"[" {ANY_SPACE} {name} "("'
            prose += f" & ~({ANY_SPACE} {one_of([as_json, as_python])} {ANY_TEXT})"
        return f"({prose})"

    def _padding(self) -> str:
        return SPACE if self.syntax.body in ("object", "array", "xml") else ""

    def _calls(self) -> str:
        """What follows the first opener."""
        lark, syntax, padding = self.lark, self.syntax, self._padding()
        call = lark.rule(one_of(map(self._call, self.schemas)))
        closer = f"{padding} {lark.literal(syntax.closer)}" if syntax.closer else ""
        if syntax.body == "array" or syntax.opener.endswith("["):
            items = call + f' ("," " "? {call})*' * self.several
            return f'"[" {items} "]" {closer}' if syntax.body == "array" else f"{items} {closer}"
        if not self.several:
            return f"{call} {closer}"
        # Padding may follow the last call too, or a newline would commit the model to another.
        whole = lark.rule(f"{call} {closer} {padding}")
        return f"{whole} ({lark.literal(syntax.opener)} {padding} {whole})*"

    def _call(self, name: str) -> str:
        lark, syntax, schema = self.lark, self.syntax, self.schemas[name]
        with blamed_on("tools", name):
            if syntax.body == "xml":
                start = quoted(f"{marks.FUNCTION}{name}>\n")
                return f"{start} {ArgumentRules(lark, schema).xml()} {quoted(marks.FUNCTION_END)}"
            if syntax.body == "gemma":
                return f"{quoted(marks.GEMMA_CALL + name)} {ArgumentRules(lark, schema).gemma()}"
        if syntax.body == "named":
            call_id = f"({lark.literal(marks.CALL_ID)} {_SHORT_ID})?"
            return f"{quoted(name)} {call_id} {lark.literal(marks.ARGS)} {lark.json(schema)}"
        pieces = ["{", '"name"', ":", " ", f'"{name}"', ",", " ", f'"{syntax.arguments_key}"', ":"]
        head = " ".join(quoted(piece) + "?" * (piece == " ") for piece in [*pieces, " "])
        # The lexer follows the longest terminal: beside free text the head must be one, and
        # beside a JSON response it must break where JSON does.
        if not self.response:
            head = lark.terminal(head)
        call_id = _ID_MEMBER * syntax.short_ids
        return f'{head} {lark.json(schema)} {call_id} "}}"'

    def _harmony(self) -> str:
        lark = self.lark
        channel, message = lark.literal(marks.CHANNEL), lark.literal(marks.MESSAGE)
        prose = without(ANY_TEXT, marks.START, marks.CHANNEL, marks.END)
        rest = f"{message} {lark.until(prose, marks.END)} {lark.literal(marks.START + 'assistant')}"
        kind = f'(" json" | " " {lark.literal(marks.CONSTRAIN)} "json")?'
        calls = []
        for name, schema in self.schemas.items():
            to = quoted(f" {marks.RECIPIENT}{name}")
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to})'
            calls.append(f"{header} {kind} {message} {lark.json(schema)}")
        options = []
        if calls:
            preamble = f'({channel} "commentary" {rest})?' * (not self.forced and not self.response)
            options.append(f"{preamble} {one_of(calls)}")
        if not self.forced:
            answer = self._response() if self.response else lark.terminal(prose)
            options.append(f'{channel} "final" {kind} {message} {answer}')
        # The model's own EOS ids, <|call|> and <|return|>, end the last message.
        return f'({channel} "analysis" {rest})? {one_of(options)}'

    def _response(self) -> str:
        assert self.response is not None
        kind, spec = self.response.kind, self.response.spec
        if not isinstance(spec, str):
            return self.lark.rule(one_of(map(quoted, spec)))
        with blamed_on(self.response.sent_as):
            return self.lark.rule(embeddable_rule(kind, spec))
