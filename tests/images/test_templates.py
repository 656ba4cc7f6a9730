"""Images in the templates that vision models really ship, read from the trl package."""

import json
import random
import re

import pytest

from prong.engine.errors import RequestError
from prong.engine.text.tokenizer import Tokenizer
from prong.jobs.job import parse_job
from prong.jobs.messages import split_images
from tests.chat_formats.families import make_tokenizer
from tests.chat_formats.real_templates import chat, load, source_of, unrepaired
from tests.images.files import image_part, text_part
from tests.support.tokenizers import write_byte_level_tokenizer

PLACEHOLDERS = {
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5_think"), "<|image_pad|>"),
    **dict.fromkeys(("gemma4", "gemma4_v2", "gemma4_v10"), "<|image|>"),
    "gemma3": "<start_of_image>",
    "mistral_medium_3_5": "[IMG]",
    "smolvlm": "<image>",
}
IMAGE = image_part("data:;base64,AAAA")
QUESTION = [{"role": "user", "content": [text_part("a"), text_part("b"), IMAGE, text_part("c")]}]
TEXT_ONLY = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


def rendered(tokenizer, messages, shape=list):
    """The prompt, and the field of each placeholder's image."""
    [sent] = parse_job({"messages": messages}).prompts
    signed, images = split_images(sent.messages)
    text, order = tokenizer.render_with_images(shape(signed), {})
    return text, [images[number].field for number in order]


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_chat_with_images_is_rendered_as_transformers_renders_it(name):
    def messages(image):
        turns = [[image, text_part("One"), image], [text_part("Two")], [text_part("Three"), image]]
        roles = ("user", "assistant", "user")
        return [{"role": role, "content": parts} for role, parts in zip(roles, turns, strict=True)]

    tokenizer, chat_format = load(name)
    text, fields = rendered(tokenizer, messages(IMAGE), chat_format.template_messages)
    assert text == unrepaired(name, messages({"type": "image"}))
    assert fields == ["messages[0].content[0]", "messages[0].content[2]", "messages[2].content[1]"]


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_any_chat_shows_every_text_and_every_image(name):
    (tokenizer, chat_format), rng = load(name), random.Random(name)
    for shape in ["uct", "uCttu", "usu", "su", "uau", "uu", "tu", "uCtt", "uasu"]:
        messages, sent = chat(shape), []
        for at, message in enumerate(messages):
            if shape[at] in "ts" or rng.random() < 0.5:
                said = [text_part(message["content"])] if message["content"] else []
                message["content"] = [*said, IMAGE]
                sent.append(f"messages[{at}].content[{len(said)}]")
        text, fields = rendered(tokenizer, messages, chat_format.template_messages)
        assert sorted(fields) == sent and text.count(PLACEHOLDERS[name]) == len(sent), shape
        assert set(re.findall(r"word\d+x", json.dumps(messages))) <= set(
            re.findall(r"word\d+x", text)
        )
        assert "'type'" not in text and text.encode()


def test_a_results_image_stays_in_it_or_else_follows_from_the_user():
    messages = chat("uct")
    messages[2]["content"] = [text_part("Done"), IMAGE]
    endings = {
        "qwen3_vl": "Done<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>",
        "gemma4": "<|turn>user\n<|image|><turn|>\n<|turn>model\n",
    }
    for name, ending in endings.items():
        tokenizer, chat_format = load(name)
        assert ending in rendered(tokenizer, messages, chat_format.template_messages)[0]


def showing(messages):
    parts = "{% for p in m.content %}{{ p.text or '<img>' }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return make_tokenizer("{% for m in " + messages + " %}" + content + ";{% endfor %}")


def test_images_are_listed_as_their_placeholders_are_when_a_repair_moves_them():
    messages = [{"role": role, "content": [text_part(role), IMAGE]} for role in ("user", "system")]
    tokenizer = showing("messages if m.role == 'user' or m == messages[0]")
    fields = ["messages[1].content[1]", "messages[0].content[1]"]
    assert rendered(tokenizer, messages) == ("system<img>;user<img>;", fields)


@pytest.mark.parametrize(
    "shown", ["messages[-1:]", "messages | reverse", "messages + messages[1:]"]
)
def test_a_template_that_drops_turns_or_repeats_images_is_an_error(shown):
    messages = [*QUESTION, {"role": "assistant", "content": "d"}, *QUESTION]
    with pytest.raises(RequestError, match="messages: the model's chat template leaves out an im"):
        rendered(showing(shown), messages)


def test_a_template_for_text_gets_the_placeholder_of_the_processors(tmp_path):
    folder = write_byte_level_tokenizer(tmp_path)
    with pytest.raises(RequestError, match=r"messages: .* cannot show images"):
        rendered(Tokenizer(folder, 1000, TEXT_ONLY), QUESTION)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source_of("gemma3")}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    for own, operators in (TEXT_ONLY, None), (None, TEXT_ONLY):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": own}))
        text, _ = rendered(Tokenizer(folder, 1000, operators), QUESTION)
        assert text == "user:a\nb<start_of_image>c;"
