"""The signals that ask a server to drain and exit."""

import asyncio
import signal
from collections.abc import Callable


def on_stop_signals(handler: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, handler)
