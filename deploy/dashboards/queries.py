"""PromQL for the release that a dashboard's variables select."""


def now(metric: str, *matchers: str) -> str:
    selector = ", ".join(['namespace=~"$namespace"', 'job="$job"', *matchers])
    return f"{metric}{{{selector}}}"


def rate(metric: str, by: str = "", *matchers: str) -> str:
    return f"sum by ({by}) (rate({now(metric, *matchers)}[$__rate_interval]))"


def quantile(share: float, histogram: str, by: str = "") -> str:
    buckets = rate(f"{histogram}_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets})"


def mean(histogram: str, by: str = "") -> str:
    return f"{rate(f'{histogram}_sum', by)} / {rate(f'{histogram}_count', by)}"


def of_routers(query: str) -> str:
    """For the process metrics, which routers and shards both have."""
    return f"{query} and on (instance) {now('shardbag_ready')}"


def of_shards(query: str) -> str:
    """Adds the label `shard` to a query by instance."""
    return f"{query} * on (instance) group_left (shard) {now('shardbag_shard_info')}"
