"""Images through each interface, to a stand-in for the model's vision that notes what it gets."""

import asyncio
import json
import logging
import re
import threading
from dataclasses import replace

import anthropic
import httpx2
import numpy as np
import openai
import pytest

from prong import LLM
from prong.config.settings import checked_config
from prong.engine.errors import RequestError, StartupError
from prong.engine.scheduling.sequence_group import Prompt
from prong.handler import make_handler
from prong.jobs import limits
from tests.images.files import Stall, data_url, image_part, in_base64, noise, saved, text_part
from tests.test_docs import page

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %};{% endfor %}assistant:"
)
FIRST, SECOND = noise(5, 3), noise(7, 2, seed=1)
PROMPT = "user:<image>Compare<image>;assistant:"
TOOL = {"type": "function", "function": {"name": "look"}}


class StandIn:
    """An image takes a token for each of its columns."""

    def __init__(self, tokenizer):
        self.tokenizer, self.seen, self.threads = tokenizer, [], set()

    def token_ids(self, text, pictures, tick):
        images = [picture.decode() for picture in pictures]
        self.seen.append((text, [np.asarray(image).tolist() for image in images]))
        self.threads.add(threading.current_thread().name.split("_")[0])
        return [5] * sum(image.width for image in images) + self.tokenizer.encode(text)

    def prompt(self, text, pictures, tick):
        return Prompt(self.token_ids(text, pictures, tick))

    def close(self):
        pass

    def tokens_after(self, calls, text=PROMPT):
        """The prompt's length, once it is sure that each call brought that text and both images."""
        images = [np.asarray(image).tolist() for image in (FIRST, SECOND)]
        assert self.seen == [(text, images)] * calls and self.threads == {"prong-images"}
        return FIRST.width + SECOND.width + len(self.tokenizer.encode(text))


@pytest.fixture(scope="module")
def llm(tiny):
    options = {"chat_template": TEMPLATE, "allow_private_media": True}
    with LLM(tiny, device="cpu", kv_cache_tokens=1024, **options) as llm:
        yield llm


@pytest.fixture(autouse=True)
def vision(llm):
    llm.engine.vision = StandIn(llm.engine.tokenizer)
    return llm.engine.vision


@pytest.fixture(scope="module")
def run(llm):
    handler = make_handler(llm.engine)

    async def chunks(job):
        return [chunk async for chunk in handler({"input": job})]

    return lambda **job: asyncio.run(chunks(job))


@pytest.fixture(scope="module")
def clients(run):
    """OpenAI's and Anthropic's, with each call run as a job."""

    def answer(request):
        [reply] = run(openai_route=request.url.path, openai_input=json.loads(request.content))
        if isinstance(reply.get("error"), str):
            return httpx2.Response(400, json=json.loads(reply["error"]))
        return httpx2.Response(200, json=reply)

    options = {
        "api_key": "none",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(answer)),
    }
    base = "http://127.0.0.1"
    return openai.OpenAI(base_url=f"{base}/v1", **options), anthropic.Anthropic(
        base_url=base, **options
    )


@pytest.fixture
def urls(files):
    return data_url(saved(FIRST)), files.url("/second", saved(SECOND))


@pytest.fixture
def chat(urls):
    detailed = {"type": "image_url", "image_url": {"url": urls[0], "detail": "low"}}
    return asking(detailed, text_part("Compare"), {"type": "image_url", "image_url": urls[1]})


def asking(*parts):
    return [{"role": "user", "content": [*parts]}]


def block(**source):
    return {"type": "image", "source": source}


def test_a_native_job_and_each_method_of_llm(llm, run, chat, vision):
    fields = {"messages": chat, "max_tokens": 1}

    async def inside_a_loop():
        return [*llm.stream(**fields), *[chunk async for chunk in llm.stream_async(**fields)]]

    chunks = [*run(**fields), llm.generate(**fields), *llm.stream(**fields)]
    chunks += asyncio.run(inside_a_loop()) + llm.generate(messages=[chat, chat], max_tokens=1)
    assert [choice["usage"]["input"] for [choice] in chunks] == [vision.tokens_after(7)] * 7


def test_chat_completions_and_tokenize(clients, run, chat, vision):
    reply = clients[0].chat.completions.create(model="any", messages=chat, max_tokens=1, n=2)
    [counted] = run(openai_route="/tokenize", openai_input={"messages": chat})
    assert reply.usage.prompt_tokens == counted["count"] == vision.tokens_after(2)


def test_responses(clients, urls, vision):
    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    items = asking(first, {"type": "input_text", "text": "Compare"}, second)
    reply = clients[0].responses.create(input=items, max_output_tokens=1)
    counted = clients[0].responses.input_tokens.count(input=items)
    assert reply.usage.input_tokens == counted.input_tokens == vision.tokens_after(2)


def test_messages_with_an_image_in_a_tools_result(clients, urls, vision):
    first = block(type="base64", media_type="image/jpeg", data=in_base64(saved(FIRST)))
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [block(type="url", url=urls[1])],
    }
    messages = [*asking(first), {"role": "assistant", "content": [call]}, *asking(result)]
    usage = clients[1].messages.create(model="any", messages=messages, max_tokens=1).usage
    counted = clients[1].messages.count_tokens(model="any", messages=messages)
    called = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    tokens = vision.tokens_after(2, f"user:<image>;assistant:{called};tool:<image>;assistant:")
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens == tokens


def test_each_part_that_the_manual_shows(clients, vision):
    file = saved(FIRST)
    text = page("images.md").replace("BASE64", f'"{in_base64(file)}"')
    parts = re.findall(r"\| `(\{.*\})` \|", text.replace("URL}", f'"{data_url(file)}"}}'))
    routes = {
        "image_url": lambda chat: clients[0].chat.completions.create(messages=chat, **fields),
        "input_image": lambda chat: clients[0].responses.create(input=chat, max_output_tokens=1),
        "image": lambda chat: clients[1].messages.create(messages=chat, **fields),
    }
    fields = {"model": "any", "max_tokens": 1}
    for part in map(json.loads, parts):
        routes[part["type"]](asking(part))
    assert vision.seen == [("user:<image>;assistant:", [np.asarray(FIRST).tolist()])] * 5


def test_a_chat_with_tools_and_images(llm, chat, vision):
    [choice] = llm.generate(messages=chat, tools=[TOOL], max_tokens=1)
    assert choice["usage"]["input"] == vision.tokens_after(1, json.dumps([TOOL]) + PROMPT)


def test_a_photos_base64_does_not_count_as_the_chats_json(llm, vision):
    large = saved(FIRST).ljust(limits.MAX_JSON_BYTES, b"\0")
    parts = image_part(data_url(large)), text_part("Compare"), image_part(data_url(saved(SECOND)))
    [choice] = llm.generate(messages=asking(*parts), max_tokens=1)
    assert choice["usage"]["input"] == vision.tokens_after(1)


def test_errors_name_the_part_where_each_api_has_it(clients):
    cut = saved(noise())[:100]
    system = {"role": "system", "content": "Be brief"}
    with pytest.raises(openai.BadRequestError, match="PNG file is damaged or cut short") as caught:
        messages = [system, *asking(text_part("a"), image_part(data_url(cut)))]
        clients[0].chat.completions.create(model="any", messages=messages)
    assert caught.value.param == "messages[1].content[1]"
    for part, param, words in [
        ({"type": "input_image", "image_url": data_url(cut)}, "input[0].content[0]", "damaged"),
        ({"type": "input_image", "file_id": "f"}, "input[0].content[0].file_id", "no file is"),
        ({"type": "input_file", "file_data": ""}, "input[0].content[0]", "input_file is not"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            clients[0].responses.create(instructions="Be brief", input=asking(part))
        assert caught.value.param == param
    for part, words in [
        (block(type="base64", data=in_base64(cut)), ": the PNG file is damaged"),
        (block(type="file", file_id="f"), ".source: the type file is not supported"),
        ({"type": "document"}, ": the type document is not supported"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as caught:
            clients[1].messages.create(model="a", system="b", messages=asking(part), max_tokens=1)
        assert caught.value.body["error"]["message"].startswith(f"messages[0].content[0]{words}")


def test_other_media_and_other_urls_are_refused_by_name(llm, files, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(saved(FIRST))
    others = str(path), path.as_uri(), in_base64(saved(FIRST)), "data:image/svg+xml,<svg/>"
    kinds = "video_url", "input_audio", "audio_url", "file"
    for part, words in [
        *(({"type": kind}, f"the type {kind} is not supported") for kind in kinds),
        *((image_part(url), "should begin with http://, https:// or") for url in others),
        (image_part(files.url("/" + "a" * limits.MAX_URL_CHARS, b"")), "at most 8,192 characters"),
        (image_part(None), "needs the image's URL"),
        ("Hello", "should be an object whose type is"),
    ]:
        with pytest.raises(RequestError, match=rf"^messages\[0\].content\[1\]: .*{words}"):
            llm.generate(messages=asking(text_part("a"), part))


def test_what_the_worker_cannot_take_is_refused_before_any_fetch(llm, chat, files, monkeypatch):
    def refusal(messages=chat, **settings):
        monkeypatch.setattr(llm.engine, "config", replace(llm.engine.config, **settings))
        with pytest.raises(RequestError) as caught:
            llm.generate(messages=messages)
        return str(caught.value)

    assert "maximum context length" in refusal([*chat, *asking(text_part("a" * 10**6))])
    assert "messages[8].content[0]: the chat has 18 images" in refusal(chat * 9)
    assert "LIMIT_MM_PER_PROMPT allows 1" in refusal(limit_mm_per_prompt={"image": 1})
    llm.engine.vision = None
    assert "takes no images, since it reads only text" in refusal(limit_mm_per_prompt={})
    assert "LANGUAGE_MODEL_ONLY" in refusal(language_model_only=True)
    assert not files.calls


def test_a_cancelled_job_stops_its_fetch(llm, files):
    stall = Stall()

    async def cancel():
        messages = asking(image_part(files.url("/slow", stall)))
        job = asyncio.create_task(llm.generate_async(messages=messages))
        assert await asyncio.to_thread(stall.began.wait, 10)
        job.cancel()

    asyncio.run(cancel())
    assert stall.left.wait(5)


def test_neither_the_log_nor_the_template_gets_an_image(llm, run, chat, urls, files, caplog):
    caplog.set_level(logging.DEBUG)
    tokenizer, given = llm.engine.tokenizer, []
    render = tokenizer._render
    missing = files.url("/second?key", lambda call: call.send(status=403))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "_render", lambda *args: given.append(args) or render(*args))
        run(messages=chat, max_tokens=1)
        [failure] = run(messages=asking(image_part(missing)))
    assert "status 403" in caplog.text and len(given) == 2
    for secret in urls[0][-30:], "/second":
        assert secret not in f"{caplog.text}{given!a}{failure}"


def test_the_limit_on_images_is_read_in_each_of_vllms_forms():
    def read(value):
        return checked_config("any", limit_mm_per_prompt=value).limit_mm_per_prompt

    forms = '{"image": 4, "video": 0}', "image=4, video=0", {"image": {"count": 4}, "video": 0}
    assert [*map(read, forms)] == [{"image": 4, "video": 0}] * 3
    for value in "4", "{image", "images=4", "image=-1", "image=many", {"image": True}:
        with pytest.raises(StartupError, match=r"^limit_mm_per_prompt"):
            read(value)
