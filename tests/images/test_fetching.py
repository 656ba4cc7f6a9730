"""Fetching images. Every URL here, and every redirect, names the test's own loopback server."""

import asyncio
import gzip
import threading
from hashlib import sha256

import pytest

from prong.engine.config import EngineConfig
from prong.engine.errors import FieldError
from prong.images import fetching
from prong.images.byte_limits import ByteBudget
from prong.jobs import limits
from prong.jobs.messages import SentImage
from prong.service import image_prompts
from tests.images.files import Stall, data_url, noise, saved

PHOTO, OTHER = saved(noise()), saved(noise(seed=1))


async def digests(*urls, use=lambda: None, **settings):
    images = [SentImage.at_url(url, f"part{at}") for at, url in enumerate(urls)]
    config = EngineConfig("", **{"allow_private_media": True} | settings)
    return await image_prompts.with_pictures(
        images, config, lambda pictures, _: use() or [each.digest for each in pictures]
    )


def fetched(*urls, **settings):
    return asyncio.run(digests(*urls, **settings))


def digests_of(*files):
    return [sha256(file).digest() for file in files]


def refusal(*urls, **settings):
    with pytest.raises(FieldError) as caught:
        fetched(*urls, **settings)
    assert "127.0" not in str(caught.value) and "secret" not in str(caught.value)
    return str(caught.value)


def redirect(url, **headers):
    return lambda call: call.send(status=302, Location=url, **headers)


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


def test_urls_are_fetched_together_and_once_each(files):
    both = threading.Barrier(2, timeout=10)
    first, second = (
        files.url(f"/{at}", lambda call, file=file: (both.wait(), call.send(file)))
        for at, file in enumerate((PHOTO, OTHER))
    )
    assert fetched(first, data_url(OTHER), second, first) == digests_of(PHOTO, OTHER, OTHER, PHOTO)
    assert len(files.calls) == 2


def test_a_signed_url_is_sent_as_it_is_and_a_typed_one_is_quoted(files):
    signed = files.url("/a%2Fb%7E?key=%2F%3D%7e", PHOTO)
    typed = files.url("/my%20caf%C3%A9.png", OTHER).replace("%20", " ").replace("%C3%A9", "é")
    urls = signed, files.url("/moved", redirect(signed)), typed
    assert fetched(*urls) == digests_of(PHOTO, PHOTO, OTHER)


def test_by_default_no_connection_is_made_to_a_private_address(files):
    url = files.url("/secret", PHOTO)
    for form in url, by_name(url), url.replace("127.0.0.1", "[::ffff:127.0.0.1]"):
        assert "not public, and ALLOW_PRIVATE_MEDIA" in refusal(form, allow_private_media=False)
    allowed = {"allowed_media_domains": ("127.0.0.1",), "allow_private_media": False}
    assert "not public" in refusal(url, **allowed)
    assert not files.calls


def test_the_address_is_checked_again_after_a_redirect(files, monkeypatch):
    asked = []
    monkeypatch.setattr(fetching, "is_public", lambda at: asked.append(at) or len(asked) == 1)
    url = files.url("/first", redirect(files.url("/secret", PHOTO)))
    assert "not public" in refusal(url, allow_private_media=False)
    assert asked == ["127.0.0.1"] * 2 and [call.path for call in files.calls] == ["/first"]


def test_allowed_domains_hold_at_every_hop(files):
    url = files.url("/secret", PHOTO)
    moved = files.url("/moved", redirect(by_name(url)))
    assert "ALLOWED_MEDIA_DOMAINS" in refusal(url, allowed_media_domains=("localhost",))
    assert "ALLOWED_MEDIA_DOMAINS" in refusal(moved, allowed_media_domains=("127.0.0.1",))
    assert [call.path for call in files.calls] == ["/moved"]
    assert fetched(url, allowed_media_domains=("localhost", "127.0.0.1")) == digests_of(PHOTO)


def test_a_few_redirects_are_followed_with_no_cookie_proxy_or_password(
    files, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password sesame")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    # A proxy would be asked for a whole URL, which is no route of this server's.
    monkeypatch.setenv("http_proxy", files.url("", b""))
    monkeypatch.setenv("no_proxy", "")
    urls = [files.url("/0", PHOTO)]
    for hop in range(limits.MAX_REDIRECTS + 1):
        urls.append(files.url(f"/{hop + 1}", redirect(f"/{hop}", Set_Cookie="a=b")))
    assert fetched(urls[-2]) == digests_of(PHOTO)
    assert not any(call.headers["Cookie"] or call.headers["Authorization"] for call in files.calls)
    assert "redirects over 5 times" in refusal(urls[-1])


def test_each_failure_is_named(files):
    url = files.url("/secret", PHOTO)
    answers = {
        "status 404": lambda call: call.send(status=404),
        "broken or cut short": lambda call: call.send(PHOTO[:50], Content_Length=len(PHOTO)),
        "reply is broken": lambda call: call.send(PHOTO, Content_Encoding="gzip"),
        "other than an http or https URL": redirect(url.replace("http", "ftp")),
        "is a web page": b"<html>Sign in</html>",
    }
    for words, answer in answers.items():
        message = refusal(data_url(PHOTO), files.url("/secret", answer))
        assert message.startswith("part1: ") and words in message
    assert "TLS" in refusal(url.replace("http", "https"))
    assert "not a valid URL" in refusal("http://")


def test_bytes_are_limited_as_they_arrive(files, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 10**6)
    monkeypatch.setattr(limits, "MAX_CHAT_IMAGE_BYTES", 1_500_000)
    largest = PHOTO.ljust(10**6, b"\0")

    def endless(call):
        call.send(PHOTO)
        while True:
            call.wfile.write(bytes(2**16))

    def packed(file):
        return lambda call: call.send(gzip.compress(file), Content_Encoding="gzip")

    def announced(call):
        call.send(Content_Length=10**6 + 1)

    for answer in endless, announced, packed(largest + b"\0"):
        assert "part0: the image is over 1 MB" in refusal(files.url("/large", answer))
    assert "part0: the image is over 1 MB" in refusal(data_url(largest + b"\0"))
    url = files.url("/largest", packed(largest))
    assert fetched(url) == fetched(data_url(largest)) == digests_of(largest)
    assert "part1: the chat's images are over 1.5 MB" in refusal(url, data_url(largest))


def test_a_slow_fetch_ends_at_the_limit(files, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCH_S", 0.05)
    assert "it took over 0.05 s" in refusal(files.url("/secret", Stall()))


def test_one_failure_ends_the_chats_other_fetches(files):
    stall = Stall()
    failing = files.url("/gone", lambda call: (stall.began.wait(10), call.send(status=410)))

    async def run():
        with pytest.raises(FieldError, match=r"part1: .* 410"):
            await digests(files.url("/slow", stall), failing)
        assert await asyncio.to_thread(stall.left.wait, 5)

    asyncio.run(run())


def test_chats_wait_for_room_and_give_it_back_however_they_end(files, monkeypatch):
    room = limits.MAX_IMAGE_BYTES + len(PHOTO)
    monkeypatch.setattr(image_prompts, "_FETCHED", ByteBudget(room))
    stall, url = Stall(), files.url("/photo", PHOTO)
    both = threading.Barrier(2, timeout=10)

    def meet():
        both.wait()

    async def run():
        stalled = asyncio.create_task(digests(files.url("/slow", stall)))
        await asyncio.to_thread(stall.began.wait, 10)
        gives_up, *waiting = (asyncio.create_task(digests(url, use=meet)) for _ in range(3))
        # Base64 needs no room.
        assert await digests(data_url(OTHER)) == digests_of(OTHER)
        assert len(files.calls) == 1
        gives_up.cancel()
        stalled.cancel()
        # These meet only if the first keeps no more than its file needs.
        assert await asyncio.gather(*waiting) == [digests_of(PHOTO)] * 2
        async with asyncio.timeout(5), image_prompts._FETCHED.reserved(room):
            assert await asyncio.to_thread(stall.left.wait, 5)

    asyncio.run(run())
