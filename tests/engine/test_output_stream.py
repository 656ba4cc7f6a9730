import asyncio

from prong.engine.output_stream import OutputStream, wake
from prong.engine.request import ChoiceDelta


def test_a_rest_gathers_news_and_ends_with_the_job():
    async def scenario():
        reply = OutputStream(lambda _: None)
        resting = asyncio.ensure_future(reply.rest(3600))
        await asyncio.sleep(0)
        assert reply.post([ChoiceDelta(0, "a", [1], 1)], ended=False) is None
        wake([reply.post([ChoiceDelta(0, "b", [2], 2, finish_reason="stop")], ended=True)])
        await resting
        await reply.rest(3600)
        return [news async for news in reply]

    assert asyncio.run(scenario()) == [[ChoiceDelta(0, "ab", [1, 2], 2, finish_reason="stop")]]


def test_news_wakes_a_reader_whose_rest_ran_out():
    async def scenario():
        reply = OutputStream(lambda _: None)
        await reply.rest(0)
        reading = asyncio.ensure_future(anext(aiter(reply)))
        await asyncio.sleep(0)
        wake([reply.post([ChoiceDelta(0, "a", [1], 1)], ended=False)])
        return await reading

    assert asyncio.run(scenario()) == [ChoiceDelta(0, "a", [1], 1)]
