"""Text to token ids and back: the one home of transformers' tokenizers."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from prong.engine.errors import RequestError, StartupError
from prong.engine.text.chat import ChatTemplate, Messages
from prong.engine.text.verbatim import verbatim_encoder
from prong.engine.text.vocabulary import Vocabulary

# Unicode normalisation composes at most this many characters into one.
_LONGEST_COMPOSITION = 4


class Tokenizer:
    """Safe to share between threads. `vocab_size` is the model's logit width."""

    def __init__(self, folder: Path, vocab_size: int, chat_template: str | None = None) -> None:
        pretrained = _load(folder)
        self._backend = pretrained.backend_tokenizer
        self._bos_id: int | None = pretrained.bos_token_id
        self._chat = ChatTemplate(pretrained, chat_template)
        self.chat_template = self._chat.source
        self.vocab_size = vocab_size
        eos_id = pretrained.eos_token_id
        self.eos_ids = frozenset([eos_id] if eos_id is not None and eos_id < vocab_size else [])
        self.special_ids: frozenset[int] = frozenset(
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special and token_id < vocab_size
        )
        decoder = self._backend.decoder
        self.vocabulary = Vocabulary(
            self._backend.id_to_token,
            {"type": "none"} if decoder is None else orjson.loads(decoder.__getstate__()),
            vocab_size,
        )
        self.token_bytes: Callable[[int], bytes] = self.vocabulary.__getitem__

    @cached_property
    def max_token_chars(self) -> int:
        """The most characters of input that one token covers. First use reads the vocabulary."""
        longest = max(map(len, self._backend.get_vocab()))
        return longest if self._backend.normalizer is None else longest * _LONGEST_COMPOSITION

    def encode(self, text: str) -> list[int]:
        [ids] = _encode(self._backend, [text], "prompt", add_special_tokens=True)
        text_start = next((at for at, each in enumerate(ids) if each != self._bos_id), len(ids))
        return self._known_to_model(ids[max(text_start - 1, 0) :], "prompt")

    def encode_plain(self, text: str) -> list[int]:
        return self._known_to_model(_encode(self._backend, [text], "prompt")[0], "prompt")

    def encode_verbatim(self, texts: Sequence[str], field: str) -> list[list[int]]:
        """Each text as the model would write it: no added space, and no special token.

        What the vocabulary cannot spell is lost, and ids may lie past `vocab_size`.
        """
        return _encode(self._verbatim_encoder, texts, field)

    def encode_chat(self, messages: Messages, /, **template_kwargs: Any) -> list[int]:
        ids = self._chat.apply(messages, template_kwargs, tokenize=True)
        return self._known_to_model(ids, "messages")

    def render_chat(self, messages: Messages, /, **template_kwargs: Any) -> str:
        return self._chat.apply(messages, template_kwargs, tokenize=False)

    def spellings(self, word: str) -> list[tuple[int, ...]]:
        """The token sequences of a bad word, without and with a leading space."""
        bare = word.lstrip() or word
        forms = [bare, " " + bare] if bare else []
        # Only the ordinary encoding can name a special token.
        encodings = self.encode_verbatim(forms, "bad_words") + _encode(
            self._backend, forms[:1], "bad_words"
        )
        return [
            ids
            for ids in dict.fromkeys(map(tuple, encodings))
            if ids and max(ids) < self.vocab_size
        ]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def decode(self, ids: Iterable[int]) -> str:
        """The whole text of `ids`, special tokens included."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.strips_first_space else text

    @cached_property
    def _verbatim_encoder(self) -> Any:
        return verbatim_encoder(self._backend)

    def _known_to_model(self, ids: list[int], field: str) -> list[int]:
        if ids and max(ids) >= self.vocab_size:
            raise RequestError(
                field,
                f"holds token id {max(ids)}, but the model's ids end at {self.vocab_size - 1}",
            )
        return ids


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        pretrained = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        backend = pretrained.backend_tokenizer
    except Exception as error:  # Each file format fails with a type of its own.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"No usable tokenizer in {folder}: it needs a tokenizer.json ({cause})"
        ) from error
    # Given a model's config alone, transformers makes up a tokenizer with no vocabulary.
    if backend.get_vocab_size(with_added_tokens=False) <= len(backend.get_added_tokens_decoder()):
        raise StartupError(f"No usable tokenizer in {folder}: it needs a tokenizer.json")
    backend.no_padding()
    backend.no_truncation()
    pretrained.model_max_length = sys.maxsize
    return pretrained


def _encode(
    backend: Any, texts: Sequence[str], field: str, add_special_tokens: bool = False
) -> list[list[int]]:
    try:
        # Unlike `encode`, the batch call releases the GIL.
        encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    except (TypeError, UnicodeError):
        raise RequestError(field, "holds a lone surrogate; send valid Unicode") from None
    return [encoding.ids for encoding in encodings]
