"""Brings a chat's images to the model's vision. It is imported for the first chat that has one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from prong.engine.config import EngineConfig
from prong.engine.request import Picture, Tick
from prong.images.base64_files import read_base64
from prong.images.byte_limits import ByteBudget, ByteCount
from prong.images.decoding import checked_picture
from prong.images.fetching import fetch_all
from prong.jobs import limits
from prong.jobs.messages import SentImage
from prong.service.off_loop import on_threads

_Result = TypeVar("_Result")

# Pixels exist only on these threads, so their number bounds that memory.
_DECODING = ThreadPoolExecutor(limits.MAX_DECODING_CHATS, "prong-images")
_FETCHED = ByteBudget(limits.MAX_FETCHED_BYTES)


async def with_pictures(
    images: Sequence[SentImage],
    config: EngineConfig,
    use: Callable[[Sequence[Picture], Tick], _Result],
) -> _Result:
    """Fetches and checks the images, and calls `use` on a thread. Raises RequestError.

    It must run on the background loop, where all chats share one budget.
    """
    linked, count = [image for image in images if image.base64_at is None], ByteCount()
    # Reserved whole, since chats that each waited for a little more could wait for ever.
    most = min(len(linked) * limits.MAX_IMAGE_BYTES, limits.MAX_CHAT_IMAGE_BYTES)
    async with _FETCHED.reserved(most) as keep:
        fetched = await fetch_all(linked, config, count)
        keep(count.total)

        def work(tick: Tick) -> _Result:
            pictures = []
            for image in images:
                tick()
                is_linked = image.base64_at is None
                file = fetched[image.source] if is_linked else read_base64(image, count)
                pictures.append(checked_picture(file, image.field))
            return use(pictures, tick)

        return await on_threads(work, (_DECODING, limits.MAX_ENCODING_S))
