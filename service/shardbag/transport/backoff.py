"""Pauses that grow, and that keep many callers out of step."""

import random

# The global generator is the application's, which may have seeded it alike in every process.
_random = random.SystemRandom()


def jittered(seconds: float) -> float:
    """Within 20%, as in gRPC's connection backoff."""
    return seconds * _random.uniform(0.8, 1.2)


class Backoff:
    """A pause that doubles each time that it is taken, until it is reset."""

    def __init__(self, first_seconds: float) -> None:
        self._first = self._next = first_seconds

    def reset(self) -> None:
        self._next = self._first

    def take(self, longest_seconds: float) -> float:
        seconds = min(self._next, longest_seconds)
        self._next = 2 * seconds
        return jittered(seconds)
