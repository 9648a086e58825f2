"""A caller's cancellation is never lost."""

import asyncio

import pytest

from shardbag import AsyncClient, Unavailable


def test_not_even_one_that_comes_as_the_call_fails():
    async def main():
        failure = asyncio.get_running_loop().create_future()
        waiting = asyncio.create_task(AsyncClient("127.0.0.1:1")._in_time(failure))
        await asyncio.sleep(0)
        failure.set_exception(Unavailable("no router"))
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting

    asyncio.run(main())
