"""Text to token ids and back: the one home of transformers' tokenizers.

transformers decides what the tokenizer is, and applies chat templates. Beside torch it takes
seconds to import, so a worker keeps it in a side process and holds only the finished backend.
Where the folder's files say all that there is to say, only chats wait for that process.
"""

import gc
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import tokenizers

from ..errors import InternalError, RequestError, StartupError
from . import long_text
from .chat import ChatTemplate, RenderedChat
from .chat_fitting import QUESTION
from .chat_repairs import Messages
from .plain_tokenizer import read_plain_tokenizer
from .side_process import OverdueError, ProcessDiedError, SideProcess
from .verbatim import verbatim_encoder
from .vocabulary import Vocabulary

# A template is a program, and may never end. A new process's start counts towards this.
MAX_RENDER_S = 20
_RENDER_TRIES = 3
_TEKKEN = "tekken.json"

# Unicode normalisation composes at most this many characters into one.
_LONGEST_COMPOSITION = 4
# What transformers imports if it can, and no tokenizer needs.
_HEAVY_PACKAGES = (
    "torch", "torchvision", "torchaudio", "torchao", "triton", "kernels", "accelerate", "peft",
    "tensorflow", "keras", "jax", "flax", "mlx", "sklearn", "scipy", "pandas", "datasets", "PIL",
    "cv2", "librosa", "soundfile", "mistral_common", "openai", "rich",
)  # fmt: skip


def start_transformers() -> SideProcess | None:
    """Starts transformers' side process. None if this process has imported it anyway."""
    return None if "transformers" in sys.modules else SideProcess(_warm_up, _HEAVY_PACKAGES)


def link_backend() -> None:
    """Makes the backend find its system calls, which it cannot while a library is being loaded."""
    tokenizers.Tokenizer(tokenizers.models.BPE())


class Tokenizer:
    """A model's thread-safe tokenizer and chat template. `vocab_size` is the logits' width.

    `name` is the folder's id on the Hub. Without `process`, transformers runs in this one.
    """

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        chat_template: str | None = None,
        *,
        name: str | None = None,
        process: SideProcess | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._process = process
        self._template_defaults = dict(template_defaults or {})
        source = _Source(folder.absolute(), name, chat_template)
        try:
            parts, self._render = _open_beside(process, source) if process else _open_here(source)
        except ProcessDiedError:
            raise StartupError(
                f"transformers crashed on the tokenizer in {folder}: see the log above"
            ) from None
        self._backend = parts.backend
        self._backend.encode_special_tokens = parts.splits_special_tokens
        self._bos_id = parts.bos_id
        self.chat_template = parts.chat_template
        self.vocab_size = vocab_size
        eos_id = parts.eos_id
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
        self.token_text: Callable[[int], str] = cache(self.vocabulary.text)
        if template_defaults:
            self._check_template_defaults()

    @cached_property
    def max_token_chars(self) -> int:
        """The most characters of input that one token covers. First use reads the vocabulary."""
        longest = max(map(len, self._backend.get_vocab()))
        return longest if self._backend.normalizer is None else longest * _LONGEST_COMPOSITION

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """A text's ids. `framed` adds the tokenizer's special tokens, with at most one BOS."""
        return [*chain.from_iterable(self.encode_runs(text, "prompt", framed))]

    def encode_runs(self, text: str, field: str, framed: bool) -> Iterator[list[int]]:
        """The same ids, a run at a time. Errors name `field`."""
        if len(text) <= long_text.WINDOW_CHARS:
            runs = iter(_encode(self._backend, [text], field, framed))
        else:
            runs = self._long_runs(text, field, framed)
        for at, ids in enumerate(runs):
            if framed and not at:
                first = next((at for at, each in enumerate(ids) if each != self._bos_id), len(ids))
                del ids[: max(first - 1, 0)]
            yield self._known_to_model(ids, field)

    def _long_runs(self, text: str, field: str, framed: bool) -> Iterator[list[int]]:
        def encode(window: str) -> Any:
            with _valid_unicode(field):
                return self._backend.encode_batch([window], add_special_tokens=False)[0]

        frame = self._backend.encode("a", add_special_tokens=framed)
        inside = [at for at, source in enumerate(frame.sequence_ids) if source is not None]
        runs = long_text.ids_by_window(encode, text, field)
        yield frame.ids[: inside[0]] + next(runs)
        yield from runs
        yield frame.ids[inside[-1] + 1 :]

    def encode_verbatim(self, texts: Sequence[str], field: str) -> list[list[int]]:
        """Each text as the model would write it: no added space, and no special token.

        What the vocabulary cannot spell is lost, and ids may lie past `vocab_size`.
        """
        return _encode(self._verbatim_encoder, texts, field)

    def render_chat(self, messages: Messages, /, **template_kwargs: Any) -> str:
        """A chat's prompt, from the template. It can block for seconds."""
        return self.render_with_images(messages, template_kwargs).text

    def render_with_images(self, messages: Messages, variables: dict[str, Any]) -> RenderedChat:
        """As `render_chat`, for messages whose texts may hold the signs of images."""
        try:
            return self._render(messages, self._template_defaults | variables)
        except RecursionError:
            raise RequestError("messages", "are nested too deeply; flatten them") from None

    def spellings(self, word: str) -> list[tuple[int, ...]]:
        """The token sequences of a bad word, without and with a leading space."""
        bare = word.lstrip() or word
        forms = [bare, " " + bare] if bare else []
        encodings = self.encode_verbatim(forms, "bad_words")
        # Only the ordinary encoding can name a special token.
        encodings += _encode(self._backend, forms[:1], "bad_words")
        distinct = dict.fromkeys(map(tuple, encodings))
        return [ids for ids in distinct if ids and max(ids) < self.vocab_size]

    def decode(self, ids: Iterable[int]) -> str:
        """The whole text of `ids`, special tokens included."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.strips_first_space else text

    def close(self) -> None:
        """Ends the side process, and with it chats."""
        if self._process:
            self._process.close()

    def _check_template_defaults(self) -> None:
        try:
            self.render_chat(QUESTION)
        except RequestError as error:
            # A template is free to refuse this one conversation.
            if error.field == "chat_template_kwargs":
                raise StartupError(f"DEFAULT_CHAT_TEMPLATE_KWARGS: {error.problem}") from None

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


class _Parts(NamedTuple):
    # Not always the folder's tokenizer.json: transformers rebuilds some pipelines.
    backend: Any
    splits_special_tokens: bool
    bos_id: int | None
    eos_id: int | None
    chat_template: str | None


class _Source(NamedTuple):
    """A tokenizer's folder and its name on the Hub, and the operator's template."""

    folder: Path
    name: str | None
    chat_template: str | None

    def load(self) -> Any:
        pretrained = _load(self.folder, self.name)
        if self.chat_template is None and pretrained.chat_template is None:
            pretrained.chat_template = _unread_template(self.folder)
        return pretrained


class _ChatSource(NamedTuple):
    """All that a template needs of a tokenizer, and the operator's template."""

    folder: Path
    own_template: str | None
    special_tokens: tuple[tuple[str, str], ...]
    chat_template: str | None

    def load(self) -> Any:
        from transformers import TokenizersBackend

        return TokenizersBackend(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=self.own_template,
            **dict(self.special_tokens),
        )


class _Pretrained:
    """transformers' tokenizer and its template, in the process that has transformers."""

    def __init__(self, source: _Source | _ChatSource) -> None:
        self._loaded = source.load()
        processors_template = partial(_unread_template, source.folder)
        self.chat = ChatTemplate(self._loaded, source.chat_template, processors_template)

    def parts(self) -> _Parts:
        loaded, backend = self._loaded, self._loaded.backend_tokenizer
        ids = loaded.bos_token_id, loaded.eos_token_id
        return _Parts(backend, backend.encode_special_tokens, *ids, self.chat.source)


_Render = Callable[[Messages, dict[str, Any]], RenderedChat]


def _open_here(source: _Source) -> tuple[_Parts, _Render]:
    pretrained = _Pretrained(source)
    return pretrained.parts(), pretrained.chat.render


def _open_beside(process: SideProcess, source: _Source) -> tuple[_Parts, _Render]:
    plain = read_plain_tokenizer(source.folder)
    if plain is None:
        return process.call(_kept_parts, source), partial(_render_beside, process, source)
    backend, special_tokens, template = plain
    if source.chat_template is None and template is None:
        template = _unread_template(source.folder)
    chat = _ChatSource(source.folder, template, tuple(special_tokens.items()), source.chat_template)
    if source.chat_template is not None:
        # One that does not compile fails the start.
        template = process.call(_kept_parts, chat).chat_template

    def start() -> None:
        with suppress(ProcessDiedError):
            process.call(_kept_parts, chat)

    def render(messages: Messages, variables: dict[str, Any]) -> RenderedChat:
        # However slow the first start is, it is no fault of the template's.
        starting.join()
        return _render_beside(process, chat, messages, variables)

    starting = threading.Thread(target=start, name="prong-chat-start", daemon=True)
    starting.start()
    texts = map(special_tokens.get, ("bos_token", "eos_token"))
    bos_id, eos_id = (None if text is None else backend.token_to_id(text) for text in texts)
    return _Parts(backend, False, bos_id, eos_id, template), render


@cache
def _kept(source: _Source | _ChatSource) -> _Pretrained:
    # Loading makes a million objects, and next to no garbage.
    gc.disable()
    try:
        return _Pretrained(source)
    finally:
        gc.freeze()
        gc.enable()


# After a restart, the waiting chats arrive together: one of them loads the tokenizer.
_loading = threading.Lock()


def _kept_parts(source: _Source | _ChatSource) -> _Parts:
    with _loading:
        return _kept(source).parts()


def _kept_render(
    source: _Source | _ChatSource, messages: Messages, variables: dict[str, Any]
) -> RenderedChat:
    with _loading:
        chat = _kept(source).chat
    return chat.render(messages, variables)


def _render_beside(
    process: SideProcess,
    source: _Source | _ChatSource,
    messages: Messages,
    variables: dict[str, Any],
) -> RenderedChat:
    # Another chat may be what ended the process.
    for _ in range(_RENDER_TRIES):
        try:
            return process.call(_kept_render, source, messages, variables, limit_s=MAX_RENDER_S)
        except ProcessDiedError:
            continue
        except OverdueError:
            problem = f"the chat template took over {MAX_RENDER_S} s; send a smaller chat"
            raise RequestError("messages", problem) from None
    raise InternalError("worker", "the chat template's process ended; send the job again")


def _warm_up() -> None:
    # Its advice would be to install torch.
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from transformers import TokenizersBackend  # noqa: F401


def _load(folder: Path, name: str | None) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        config = None
        if name:
            # transformers mends some repositories' tokenizers, and knows them by name alone.
            with suppress(ValueError, OSError):  # A tokenizer needs no config.
                config = AutoConfig.from_pretrained(folder, **options)
                config.name_or_path = name
        if (folder / _TEKKEN).is_file() and not (folder / "tokenizer.json").is_file():
            pretrained = _load_tekken(folder)
        else:
            pretrained = AutoTokenizer.from_pretrained(
                folder, config=config, mistral_format=False, **options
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


def _load_tekken(folder: Path) -> Any:
    """AutoTokenizer would read the vocabulary, but know neither its BOS nor its EOS."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    pretrained = convert_tekken_tokenizer(str(folder / _TEKKEN))
    pretrained.add_bos_token = True
    return pretrained


def _unread_template(folder: Path) -> str | None:
    """A template that transformers leaves to a vision model's processor, or beside tekken.json."""
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        try:
            template = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
        except (ValueError, AttributeError):
            raise StartupError(
                f"{path} is not a JSON object: mend it, or set CUSTOM_CHAT_TEMPLATE"
            ) from None
        if isinstance(template, str):
            return template
    return None


def _encode(
    backend: Any, texts: Sequence[str], field: str, add_special_tokens: bool = False
) -> list[list[int]]:
    with _valid_unicode(field):
        # Unlike `encode`, the batch call releases the GIL.
        encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]


@contextmanager
def _valid_unicode(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeError):
        raise RequestError(field, "holds a lone surrogate; send valid Unicode") from None
