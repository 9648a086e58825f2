"""The batcher's one timer, with requests that are never answered."""

import asyncio
import time

import pytest
import uvloop

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, Error
from shardbag.fanout.batcher import Batcher
from shardbag.request.combine import combine
from shardbag.request.request import Options, Request


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_each_request_expires_at_its_own_deadline_in_whatever_order_they_came(run):
    async def never(request, context):
        await asyncio.Future()

    async def main():
        batcher = Batcher(never, combine)

        async def expires(seconds):
            context = CallContext(seconds)
            with pytest.raises(DeadlineExceeded):
                await batcher.lookup(Request([], 1, Options()), context)
            assert time.monotonic() >= context.deadline

        patient = asyncio.create_task(expires(3600))
        async with asyncio.timeout(20):
            await asyncio.gather(*map(expires, (0.2, 0.05, 0.1, -1)))
            await expires(0.02)
        batcher.close(Error("closed"))
        with pytest.raises(Error, match="closed"):
            await patient

    run(main())
