"""Histograms for the request path.

Not prometheus_client's, which take two locks and scan their buckets: an observation measured five
times as long there (1.0 against 0.2 microseconds), and a lone lookup makes about twenty.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01),
    *(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)
SIZES = tuple(4**power for power in range(9))


class Series:
    """The bucket counts and the sum for one label value. Observing takes no lock."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Histogram(Collector):
    """A Prometheus histogram: one `Series` for each value of `label`, or without one, just one."""

    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        text: str,
        bounds: Sequence[float],
        label: str | None = None,
    ) -> None:
        self._name, self._text, self._bounds = name, text, bounds
        self._labels = [] if label is None else [label]
        self._series: dict[str | int, Series] = {}
        registry.register(self)

    def series(self, value: str | int = "") -> Series:
        if value not in self._series:
            self._series[value] = Series(self._bounds)
        return self._series[value]

    def keep_only(self, values: Iterable[str]) -> None:
        """Exactly these label values have a series from now on."""
        self._series = {value: self.series(value) for value in values}

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        edges = [*(repr(float(bound)) for bound in self._bounds), "+Inf"]
        for value, series in self._series.items():
            buckets = list(zip(edges, accumulate(series.counts), strict=True))
            family.add_metric([str(value)], buckets, series.total)
        yield family
