"""Shares `--gpu-memory` among every copy of the rows that a process holds, of all its models."""

import gc
import logging
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from shardbag.base.errors import Error
from shardbag.base.sizes import format_bytes
from shardbag.planner.gpu import choose_for_gpu
from shardbag_shards.kernels.gpu.tiered import TieredPooler
from shardbag_shards.kernels.gpu.watchdog import WATCHDOG
from shardbag_shards.kernels.interface import DeviceFault, DoesNotFit, Pooler, Use

log = logging.getLogger(__name__)

_Pieces = frozenset[int]
# Another process on the GPU may be about to free memory.
_RETRY_SECONDS = 10.0


class GpuBudget:
    """Serving versions get the GPU first, needed ones what is left, and idle ones nothing.

    A kernel reads one allocation, so a copy whose share changes leaves the GPU and is uploaded
    again. The host serves it meanwhile.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._granted = weakref.WeakKeyDictionary[TieredPooler, _Pieces]()
        self._uploaded = weakref.WeakKeyDictionary[Pooler, int]()
        """Their bytes. One that has been replaced stays until its last call ends."""
        self._retry_at = weakref.WeakKeyDictionary[TieredPooler, float]()
        self._lock = threading.Lock()
        # Not an Event: a finalizer that set one while its own thread held its lock would hang.
        self._changes = SimpleQueue[None]()
        self._note_change = partial(self._changes.put, None)
        threading.Thread(target=self._follow_changes, name="gpu-memory", daemon=True).start()

    def add(self, pooler: TieredPooler) -> None:
        """Returns once it has its first share. If the GPU cannot take that, the load fails."""
        pooler.on_change = self._note_change
        weakref.finalize(pooler, self._note_change)
        with self._lock:
            self._granted[pooler] = frozenset()
            try:
                self._upload(pooler, self._take_back_shares()[pooler])
            except BaseException:
                del self._granted[pooler]
                raise
            finally:
                self._note_change()

    def _follow_changes(self) -> None:
        while True:
            with suppress(Empty):
                self._changes.get(timeout=_RETRY_SECONDS if self._retry_at else None)
                while True:
                    self._changes.get_nowait()
            try:
                with self._lock:
                    self._take_one_step()
            except DeviceFault as fault:
                WATCHDOG.fault = fault
                return
            except Exception as error:
                cause = None if isinstance(error, Error) else error
                log.error("some rows stay on the host: %s", str(error), exc_info=cause)

    def _take_one_step(self) -> None:
        """An upload takes long enough for the shares to change again."""
        for pooler, share in self._take_back_shares().items():
            if share == self._granted[pooler]:
                self._retry_at.pop(pooler, None)
            elif self._retry_at.get(pooler, 0) <= time.monotonic():
                self._note_change()
                try:
                    self._upload(pooler, share)
                except DoesNotFit:
                    self._granted[pooler] = frozenset()
                    self._retry_at[pooler] = time.monotonic() + _RETRY_SECONDS
                    raise
                return

    def _take_back_shares(self) -> dict[TieredPooler, _Pieces]:
        """What each should have, the most pressing first. Any that has other pieces loses them."""
        uses = {pooler: pooler.use for pooler in self._granted}
        shares: dict[TieredPooler, _Pieces] = {}
        left = self._limit
        for use in Use:
            poolers = [pooler for pooler in uses if uses[pooler] is use]
            loads = {(each, at): load for each in poolers for at, load in enumerate(each.loads)}
            chosen = [] if use is Use.IDLE else choose_for_gpu(loads, left)
            left -= sum(loads[key].nbytes for key in chosen)
            for pooler in poolers:
                shares[pooler] = frozenset(at for owner, at in chosen if owner is pooler)
                if shares[pooler] != self._granted[pooler]:
                    pooler.leave_gpu()
                    self._granted[pooler] = frozenset()
        return shares

    def _upload(self, pooler: TieredPooler, share: _Pieces) -> None:
        self._granted[pooler] = share  # After a failure too, or it would be tried for ever.
        pieces = pooler.loads
        size = sum(pieces[at].nbytes for at in share)
        if share:
            self._wait_for_room(size)
            self._uploaded[pooler.move_to_gpu(share)] = size
        lookups = sum(pieces[at].lookups for at in share) / (sum(p.lookups for p in pieces) or 1)
        log.info(
            "%s of %s are on %s, for about %.0f%% of the lookups; the host pools the rest",
            *map(format_bytes, (size, sum(piece.nbytes for piece in pieces))),
            *(pooler.device, 100 * lookups),
        )

    def _wait_for_room(self, size: int) -> None:
        collected = time.monotonic()
        while sum(self._uploaded.values()) + size > self._limit:
            time.sleep(0.01)
            if time.monotonic() - collected > 1:
                gc.collect()  # A failed call's traceback may be keeping its pooler.
                collected = time.monotonic()
