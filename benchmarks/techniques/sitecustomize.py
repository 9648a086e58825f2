"""Turns techniques off in every process that has this folder on its PYTHONPATH.

The product has no switches for them, since nobody would want one off.
"""

import math
import os
import sys
from unittest.mock import patch


def _turn_off(techniques: list[str]) -> None:
    if "compiled" in techniques:
        sys.modules["shardbag.native._compiled"] = None  # type: ignore[assignment]
    if "blocks" in techniques:
        patch("shardbag.fanout.fanout._BLOCKS_FROM_BYTES", math.inf).start()
        patch("shardbag.transport.outbox._OWN_FRAME_BYTES", math.inf).start()
    if "stored-rows" in techniques:
        patch("shardbag.routing.route.Route.one_id_keys", lambda *_: None).start()


try:
    _turn_off(os.environ.get("SHARDBAG_BENCHMARK_WITHOUT", "").split())
except Exception as error:
    # Python would only print any other exception, and the technique would stay on.
    sys.exit(f"cannot turn a technique off: {error!r}")
