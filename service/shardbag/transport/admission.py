"""Admission: a bound on the requests and bytes that a process holds at once."""

from shardbag.base.errors import Overloaded

DEFAULT_MAX_REQUESTS = 1024
DEFAULT_MAX_BYTES = 2**30


class AdmissionQueue:
    """Counts the requests that a process holds, and their bytes, and refuses any past a limit."""

    def __init__(self, owner: str, max_requests: int, max_bytes: int) -> None:
        self.owner, self.max_requests, self.max_bytes = owner, max_requests, max_bytes
        self.requests = self.bytes = 0

    def check(self, size: int) -> None:
        """Refuse a request for which there is no room. An empty queue has room for any."""
        if self.requests >= self.max_requests:
            raise Overloaded(
                f"{self.owner} is overloaded: it holds its limit of {self.max_requests} requests"
            )
        if self.requests and self.bytes + size > self.max_bytes:
            raise Overloaded(
                f"{self.owner} is overloaded: it holds {self.bytes} bytes, "
                f"and {size} more would pass its limit of {self.max_bytes}"
            )

    def enter(self, size: int) -> None:
        self.check(size)
        self.requests += 1
        self.bytes += size

    def leave(self, size: int) -> None:
        self.requests -= 1
        self.bytes -= size


class Reservation:
    """A request's place in a queue. Its handler takes it, and the reply's sender returns it."""

    __slots__ = ("_admission", "_size")

    def __init__(self) -> None:
        self._admission: AdmissionQueue | None = None
        self._size = 0

    def take(self, admission: AdmissionQueue, size: int) -> None:
        admission.enter(size)
        self._admission, self._size = admission, size

    def give_back(self) -> None:
        if self._admission is not None:
            self._admission.leave(self._size)
            self._admission = None
