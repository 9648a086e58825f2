"""The memory that all the models of one shard take from."""

import threading


class SharedMemory:
    """Each model's claim on `--memory`: what it holds or is loading. Any thread may ask."""

    def __init__(self) -> None:
        self._claims: dict[object, int] = {}
        self._lock = threading.Lock()
        self.times_freed = 0
        """Rises whenever a claim shrinks, so that a load that lacked memory can be tried again."""
        self.is_serving = False
        """Whether other models' lookups may be running, which a load must then give way to."""

    def try_claim(self, owner: object, size: int, limit: int) -> int | None:
        """Raise the owner's claim to `size`. If that does not fit, gives the others' total."""
        with self._lock:
            others = sum(self._claims.values()) - self._claims.get(owner, 0)
            if others + size > limit:
                return others
            self._claims[owner] = size
            return None

    def settle(self, owner: object, size: int) -> None:
        """What the owner holds, now that it has loaded or dropped something."""
        with self._lock:
            self.times_freed += size < self._claims.pop(owner, 0)
            if size:
                self._claims[owner] = size
