"""What an HTTP lookup's backlog learns before the body is parsed."""

import asyncio
import time

import pytest
from fastapi import Request

from shardbag import DeadlineExceeded
from shardbag.base.context import CallContext
from shardbag.router.backlog import Backlog
from shardbag.router.http_backlog import HttpBacklogs
from shardbag.router.http_reader import start_timeout


def hold(body, timeout_unit=1.0, has_hung_up=False, has_unaccepted=lambda: False):
    async def receive():
        if not has_hung_up:
            await asyncio.Future()
        return {"type": "http.disconnect"}

    async def main():
        http = Request({"type": "http"}, receive)
        async with HttpBacklogs(None, has_unaccepted).holding(
            http, bytearray(body), "ctr", timeout_unit
        ):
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


@pytest.mark.parametrize(("waiting", "turns"), [(0, 1), (3, 4), (100, 16)])
def test_a_request_gives_way_only_while_connections_wait_to_be_accepted(waiting, turns):
    asked = []
    hold(b"{}", has_unaccepted=lambda: asked.append(1) or len(asked) <= waiting)
    assert len(asked) == turns


def test_the_wait_in_the_backlog_counts_against_the_timeout():
    context = CallContext(30)
    context.stage_seconds = {"read": 5.0, "queue": 2.0}
    before = time.monotonic()
    start_timeout(context, 3)
    assert before + 1 <= context.deadline + 1e-6 <= time.monotonic() + 1 + 2e-6
