"""What a load run counts. Its memory does not grow with the number of requests."""

import math
from collections import Counter
from dataclasses import dataclass, field

_STEPS_PER_E = 500  # Neighbouring buckets are 0.2% apart.
_SHORTEST = 1e-9


class Durations:
    """Durations in seconds, in buckets that grow geometrically. Percentiles are within 0.1%.

    Not prometheus_client's, which gives no percentiles, and which with buckets this fine measured
    100 times as long for each observation.
    """

    def __init__(self) -> None:
        self.count = 0
        self._buckets: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self.count += 1
        self._buckets[round(math.log(max(seconds, _SHORTEST)) * _STEPS_PER_E)] += 1

    def percentile_ms(self, percent: float) -> float | None:
        """The least duration that this share of them did not exceed; None if there are none."""
        # Without the rounding, 99.9% of 1000 is a little over 999.
        rank = math.ceil(round(self.count * percent / 100, 6))
        for bucket, count in sorted(self._buckets.items()):
            rank -= count
            if rank <= 0:
                return 1000 * math.exp(bucket / _STEPS_PER_E)
        return None


@dataclass
class Tally:
    """The answers and errors of one run. Filled in as the run goes on, so it can be watched."""

    latency: Durations = field(default_factory=Durations)
    """Of the requests that were answered."""
    send_delay: Durations = field(default_factory=Durations)
    """In an open loop, how long after its scheduled time each request was sent."""
    errors: Counter[str] = field(default_factory=Counter)
    first_messages: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    """From the start until the last request ended. Set when the run ends."""

    @property
    def answered(self) -> int:
        return self.latency.count

    def fail(self, kind: str, message: str, count: int = 1) -> None:
        if count:
            self.errors[kind] += count
            self.first_messages.setdefault(kind, message)
