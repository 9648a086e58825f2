"""Admission: a bound on the requests and bytes that a process holds at once."""

from shardbag.base.errors import Overloaded

DEFAULT_MAX_REQUESTS = 1024
DEFAULT_MAX_BYTES = 2**30
# One of several models may hold this many times what is still free. So one takes four fifths at
# most, and however many are overloaded, some room is left for the others.
_SHARE_OF_FREE = 4


class AdmissionQueue:
    """Counts the requests that a process holds, and their bytes, and refuses any past a limit."""

    def __init__(self, owner: str, max_requests: int, max_bytes: int) -> None:
        self.owner, self.max_requests, self.max_bytes = owner, max_requests, max_bytes
        self.requests = self.bytes = 0
        self._by_model: dict[str, tuple[int, int]] = {}
        """The requests and bytes of each model that has any, where there are several."""

    def check(self, size: int) -> None:
        """Refuse a request for which there is no room. An empty queue has room for any."""
        if self.requests >= self.max_requests:
            raise Overloaded(
                f"{self.owner} is overloaded: it holds its limit of {self.max_requests} requests"
            )
        if self.bytes and self.bytes + size > self.max_bytes:
            raise self._too_many_bytes(size)

    def add_bytes(self, size: int, held: int) -> None:
        """For one that holds `held` bytes already, which alone may pass the limit."""
        if self.bytes > held and self.bytes + size > self.max_bytes:
            raise self._too_many_bytes(size)
        self.bytes += size

    def _too_many_bytes(self, size: int) -> Overloaded:
        return Overloaded(
            f"{self.owner} is overloaded: it holds {self.bytes} bytes, "
            f"and {size} more would pass its limit of {self.max_bytes}"
        )

    def enter(self, size: int, model: str | None = None) -> None:
        self.check(size)
        if model is not None:
            self._take_share(size, model)
        self.requests += 1
        self.bytes += size

    def leave(self, size: int, model: str | None = None) -> None:
        self.requests -= 1
        self.bytes -= size
        if model is not None:
            requests, held = self._by_model.pop(model)
            if requests > 1:
                self._by_model[model] = requests - 1, held - size

    def _take_share(self, size: int, model: str) -> None:
        requests, held = self._by_model.get(model, (0, 0))
        if requests and (
            requests >= _SHARE_OF_FREE * (self.max_requests - self.requests - 1)
            or held + size > _SHARE_OF_FREE * (self.max_bytes - self.bytes - size)
        ):
            raise Overloaded(
                f"{self.owner} is overloaded: model {model!r} has its share of the queue, "
                f"with {requests} requests and {held} bytes"
            )
        self._by_model[model] = requests + 1, held + size


class Reservation:
    """A request's place in a queue. Its handler takes it, and the reply's sender returns it."""

    __slots__ = ("_admission", "_model", "_size")

    def __init__(self) -> None:
        self._admission: AdmissionQueue | None = None
        self._size = 0
        self._model: str | None = None

    def take(self, admission: AdmissionQueue, size: int, model: str | None = None) -> None:
        admission.enter(size, model)
        self._admission, self._size, self._model = admission, size, model

    def give_back(self) -> None:
        if self._admission is not None:
            self._admission.leave(self._size, self._model)
            self._admission = None


class HeldBytes:
    """Bytes that count towards a queue's bound as they grow, and take no request's place."""

    def __init__(self, admission: AdmissionQueue) -> None:
        self._admission, self._size = admission, 0

    def add(self, size: int) -> None:
        self._admission.add_bytes(size, self._size)
        self._size += size

    def give_back(self) -> None:
        self._admission.bytes -= self._size
        self._size = 0
