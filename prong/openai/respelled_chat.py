"""A call that is a chat in another spelling. It runs as the chat that it translates to."""

from abc import abstractmethod
from functools import partial
from typing import Annotated, Any

from prong.openai.chat import prepare_chat
from prong.openai.chat_fields import ChatFields
from prong.openai.conversation import given
from prong.openai.envelope import ServedModel
from prong.openai.fields import CallFields, only
from prong.openai.tokens import chat_tokens
from prong.service.chat_turn import ChatTurn
from prong.service.off_loop import parsed

USE_CHAT = "use /v1/chat/completions"


class RespelledChat(CallFields):
    """The body of an API whose reply is one assistant's turn."""

    chat_template_kwargs: Any = None
    include_reasoning: bool = True
    # The reply has no place for these.
    n: Annotated[Any, only(1, advice=USE_CHAT)] = None
    logprobs: Annotated[Any, only(False, advice=USE_CHAT)] = None
    prompt_logprobs: Annotated[Any, only(advice=USE_CHAT)] = None
    return_token_ids: Annotated[Any, only(False, advice=USE_CHAT)] = None

    @abstractmethod
    def chat_body(self) -> dict[str, Any]:
        """These fields as those of `/v1/chat/completions`. None leaves one out."""

    async def turn(self, model: ServedModel, native: dict[str, Any]) -> tuple[ChatTurn, ChatFields]:
        chat, native = await self._as_chat(native)
        return await prepare_chat(model, chat, native), chat

    async def count_tokens(self, model: ServedModel, native: dict[str, Any]) -> int:
        return len(await chat_tokens(model, *await self._as_chat(native)))

    async def _as_chat(self, native: dict[str, Any]) -> tuple[ChatFields, dict[str, Any]]:
        # The values only tell whether the work is long.
        return await parsed(partial(self._split_chat, native), vars(self))

    def _split_chat(self, native: dict[str, Any], _: object) -> tuple[ChatFields, dict[str, Any]]:
        shared = {
            "chat_template_kwargs": self.chat_template_kwargs,
            "include_reasoning": self.include_reasoning,
        }
        return ChatFields.split(shared | native | given(self.chat_body()))
