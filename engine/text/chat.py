"""A transformers tokenizer's chat template, with failures turned into Prong's errors."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..errors import RequestError, StartupError
from .chat_fitting import QUESTION, ChatFitter
from .chat_images import ImageStyle, has_images, image_numbers, placeholder_of
from .chat_repairs import Messages

# Of `apply_chat_template`'s own parameters.
_OPEN_TO_JOBS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


class RenderedChat(NamedTuple):
    """A chat's prompt, and the number of the image for each of its placeholders."""

    text: str
    images: list[int]


class ChatTemplate:
    """Renders chats with the tokenizer's template, or with the operator's `override`.

    `processors_template` reads the one that a vision model may keep for its processor.
    """

    def __init__(
        self, pretrained: Any, override: str | None, processors_template: Callable[[], str | None]
    ) -> None:
        self._pretrained = pretrained
        self._own_template, self._processors_template = (
            pretrained.chat_template,
            processors_template,
        )
        self._fitter = ChatFitter(self._try, is_operators=override is not None)
        if override is not None:
            pretrained.chat_template = override
            self._check_syntax()
        named = pretrained.chat_template
        self.source: str | None = named.get("default") if isinstance(named, dict) else named
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - _OPEN_TO_JOBS

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> RenderedChat:
        """The prompt, which holds all of the chat, reworded where the template needs that."""
        if self.source is None:
            raise RequestError("messages", "this model has no chat template; send a prompt instead")
        if reserved := sorted(self._reserved & variables.keys()):
            raise RequestError(
                "chat_template_kwargs", f"{reserved[0]} is not a template variable; leave it out"
            )
        if variables.get("documents") and "documents" not in self.source:
            raise RequestError(
                "documents", "this model's chat template cannot show them; put them in a message"
            )
        sent = messages
        style = self._image_style if any(map(has_images, messages)) else None
        messages, variables = self._fitter.fit(messages, dict(variables), style)
        if variables.get("continue_final_message") and (
            messages[-1]["role"] != sent[-1]["role"] or sent[-1].get("tool_calls")
        ):
            problem = "needs a last message that has no calls, and that the template can show"
            raise RequestError("continue_final_message", problem)
        try:
            text = self._apply(style.written(messages) if style else messages, variables)
        except Exception as error:  # A template is a program: it can raise anything.
            # Words that the template spells out in full cannot be the user's.
            is_own_wording = str(error) and str(error) in self.source
            cause = str(error) if is_own_wording else type(error).__name__
            raise RequestError(
                "messages",
                f"the model's chat template failed ({cause}); check the roles and their content",
            ) from None
        return RenderedChat(text, image_numbers(messages) if style else [])

    @cached_property
    def _image_style(self) -> ImageStyle:
        """A template that knows no images gets, in its texts, what the model's others write."""

        def written_by(template: Any) -> str | None:
            return placeholder_of(partial(self._try, variables={"chat_template": template}))

        if placeholder := written_by(self.source):
            return ImageStyle(placeholder, takes_parts=True)
        if placeholder := written_by(self._own_template) or written_by(self._processors_template()):
            return ImageStyle(placeholder, takes_parts=False)
        problem = "the model's chat template cannot show images; set CUSTOM_CHAT_TEMPLATE"
        raise RequestError("messages", problem)

    def _apply(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        ending = {"add_generation_prompt": not variables.get("continue_final_message")}
        return self._pretrained.apply_chat_template(
            messages, tokenize=False, **{**ending, **variables}
        )

    def _try(self, messages: Messages, variables: Mapping[str, Any]) -> str | None:
        try:
            return self._apply(messages, variables)
        except Exception:
            return None

    def _check_syntax(self) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self._pretrained.apply_chat_template(QUESTION, tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template does not compile: line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # It compiled, and is free to refuse this one conversation.
            return
