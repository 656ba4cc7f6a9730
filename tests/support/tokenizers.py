"""Tiny, deterministic tokenizers, written as the files that a model repository holds."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

VOCAB_SIZE = 512

SENTENCES = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.",
    "Name a colour: red, green, blue or yellow. Hello world! What is the answer to this question?",
    "A river runs through the old town, where people gather in the morning to trade their bread.",
    "Building a small boat takes patience; sailing it across the water takes something more.",
    "In 1997 there were 42 stations, 100 trains and 2048 passengers waiting for their tickets.",
    'The user wrote {"name": "Ada", "age": 36, "tags": ["one", "two"], "ok": true, "x": null}.',
    "The system asks the assistant to stop when the story ends.\n\nIt is not false, it's   late.",
    "Un café naïf, déjà vu. Привет, мир! 你好，世界。 🙂 🙂",
]

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is defined and enable_thinking %}{{ 'Think: ' }}{% endif %}"
    "{% endif %}"
)

INST_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}{{ ' ' + message['content'] + eos_token }}"
    "{% else %}{{ '[INST] ' + message['content'] + ' [/INST]' }}{% endif %}"
    "{% endfor %}"
)


def write_byte_level_tokenizer(folder):
    """GPT-2 style, with no BOS: 0 is <|endoftext|>, 1 <|im_start|> and 2 <|im_end|>, the EOS."""
    tokenizer = _byte_level(models.BPE())
    trainer = BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(SENTENCES, trainer)
    return _save(
        folder,
        tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML_TEMPLATE,
    )


def write_sentencepiece_tokenizer(folder):
    """Llama 2 style: 0 is <unk>, 1 <s>, 2 </s>, the EOS, and the 256 fallback bytes follow."""
    special = ["<unk>", "<s>", "</s>"]
    reserved = special + [f"<0x{byte:02X}>" for byte in range(256)]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    # Newlines, emoji and most scripts get no piece, so that they fall back to bytes.
    learner.train_from_iterator(
        [sentence.replace("\n", " ") for sentence in SENTENCES[:-1]] + ["café"],
        BpeTrainer(vocab_size=VOCAB_SIZE - len(reserved), show_progress=False),
    )
    learned = json.loads(learner.to_str())["model"]
    pieces = reserved + sorted(learned["vocab"], key=learned["vocab"].get)

    tokenizer = Tokenizer(
        models.BPE(
            _number(pieces),
            [tuple(merge) for merge in learned["merges"]],
            unk_token="<unk>",
            fuse_unk=True,
            byte_fallback=True,
        )
    )
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(content=" ", left=1),
        ]
    )
    return _save(
        folder,
        tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=INST_TEMPLATE,
    )


def write_letter_tokenizer(folder, pieces, eos=None):
    """Id i is pieces[i]. `eos` is the text of an EOS token, which takes the next id, or None."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab = _number([to_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in vocab
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    tokenizer = _byte_level(models.BPE(vocab, merges), use_regex=False)
    if eos:
        tokenizer.add_special_tokens([eos])
    return _save(folder, tokenizer, eos_token=eos or None)


def _number(pieces):
    return {piece: token_id for token_id, piece in enumerate(pieces)}


def _byte_level(model, use_regex=True):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _save(folder, tokenizer, **settings):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        # Beside a Qwen2 config, AutoTokenizer rebuilds the pipeline as Qwen's own unless it finds
        # an auto_map. The class named here is never loaded.
        "auto_map": {"AutoTokenizer": [None, "unused.Unused"]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def encode_chat(tokenizer, messages, /, **template_kwargs):
    return tokenizer.encode(tokenizer.render_chat(messages, **template_kwargs), framed=False)


def ids_of(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
