"""From a caller's part to the answer, through a real processor and tower."""

import pytest
from PIL import Image
from transformers import AutoTokenizer

from prong import LLM
from prong.engine.errors import RequestError
from tests.engine.vision.oracle import load_model, tiny_inputs
from tests.images.files import data_url, image_part, noise, saved, text_part
from tests.support.images import write_vision_model
from tests.test_docs import blocks


def test_the_manuals_example_sees_its_photo(tmp_path, monkeypatch, capsys):
    Image.new("CMYK", (320, 240), (0, 255, 255, 0)).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    [example] = blocks("images.md", "python")
    exec(example, {})
    assert "red" in capsys.readouterr().out.lower().replace(".", " ").split()


def test_a_chat_with_two_photos_gets_transformers_tokens(tmp_path, files, monkeypatch):
    def chat(first, second, words="and"):
        return [{"role": "user", "content": [first, text_part(words), second]}]

    folder = write_vision_model(tmp_path, "qwen3_vl")
    images, tokenizer = (
        [noise(56, 40), noise(24, 64, seed=1)],
        AutoTokenizer.from_pretrained(folder),
    )
    bare = chat({"type": "image"}, {"type": "image"})
    text = tokenizer.apply_chat_template(bare, tokenize=False, add_generation_prompt=True)
    inputs = tiny_inputs(folder, "qwen3_vl", text, images)
    exact = load_model(folder).generate(**inputs, max_new_tokens=6, eos_token_id=None)[0].tolist()

    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(images[0].rotate(90, expand=True), exif=exif)
    parts = image_part(data_url(sideways)), image_part(files.url("/photo", saved(images[1])))
    fields = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    with LLM(folder, device="cpu", kv_cache_tokens=1024, allow_private_media=True) as llm:
        [first] = llm.generate(messages=chat(*parts), **fields)
        assert (first["usage"]["input"], first["token_ids"]) == (len(exact) - 6, exact[-6:])
        # Images that are known are not decoded again.
        monkeypatch.setattr("prong.images.decoding._decode", pytest.fail)
        [again] = llm.generate(messages=chat(*parts), **fields)
        assert again["token_ids"] == first["token_ids"]
        with pytest.raises(RequestError, match="stands for an image"):
            llm.generate(messages=chat(*parts, words="<|image_pad|>"))
