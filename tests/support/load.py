"""Steady lookups in the background, each compared with the reference."""

import itertools
from functools import partial

import numpy as np

from shardbag import Client
from tests.support.callers import Callers
from tests.support.cluster import wait_until


class Load(Callers):
    """A routed and a direct client. Leaving it asserts that no answer was wrong."""

    def __init__(self, reference, address, keys=None, modes=(False, True), lookup=None, **options):
        random = np.random.default_rng(0)
        requests = [reference.request(random, size, keys) for size in (1, 2, 3, 5, 8, 13, 40)]
        self._cases = [(request, reference.outputs(*request)) for request in requests]
        self._lookup = lookup or {}
        self.wrong, self.missing = [], set()
        self._answered = [0] * (2 * len(modes))
        super().__init__(
            [Client(address, 20, direct=direct, **options) for direct in modes],
            [partial(self._call, n, itertools.count(n + 1)) for n in range(len(self._answered))],
        )

    def _call(self, number, turns):
        request, expected = self._cases[next(turns) % len(self._cases)]
        pooled = self.clients[number // 2].lookup(*request, **self._lookup)
        if not _is_right(pooled, expected):
            self.wrong.append((request, pooled))
        self.missing.add(tuple(pooled.missing))
        self._answered[number] += 1

    def advance(self, answers=5):
        """Waits until every caller has had this many more answers."""
        goals = [count + answers for count in self._answered]
        wait_until(lambda: np.all(np.array(self._answered) >= goals), "every caller is answered")

    def __exit__(self, *exception):
        super().__exit__(*exception)
        print(*self.errors[:5], sep="\n")  # pytest shows it when the test has failed
        assert not self.wrong


def _is_right(pooled, expected):
    wanted = [sums * (name not in pooled.missing) for name, sums in expected.items()]
    values = np.concatenate(wanted, axis=1)
    return (
        pooled.keys == list(expected)
        and pooled.values.shape == values.shape
        and np.allclose(pooled.values, values, rtol=1e-5, atol=1e-5)
    )
