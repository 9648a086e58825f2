"""What an HTTP lookup's backlog learns before the body is parsed."""

import asyncio

import pytest
from fastapi import Request

from shardbag import DeadlineExceeded
from shardbag.router.backlog import Backlog
from shardbag.router.http_backlog import HttpBacklogs


def hold(body, timeout_unit=1.0, has_hung_up=False):
    async def receive():
        if not has_hung_up:
            await asyncio.Future()
        return {"type": "http.disconnect"}

    async def main():
        http = Request({"type": "http"}, receive)
        async with HttpBacklogs(None).holding(http, bytearray(body), "ctr", timeout_unit):
            pass

    asyncio.run(main())


def test_a_timeout_is_read_in_the_unit_of_its_front(monkeypatch):
    stated = []
    monkeypatch.setattr(Backlog, "check", lambda _, seconds: stated.append(seconds))
    hold(b'{"timeout": 0.25}')
    hold(b'{"parameters": {"timeout": 250000}}', timeout_unit=1e-6)
    hold(b'{"features": {"timeout": [[1]]}}')
    assert stated == pytest.approx([0.25, 0.25, 30])


def test_a_caller_that_has_hung_up_gets_no_turn():
    with pytest.raises(DeadlineExceeded, match="hung up"):
        hold(b"{}", has_hung_up=True)
