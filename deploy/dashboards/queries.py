"""PromQL for the release and the models that a dashboard's variables select."""

# How the names of the metrics that are by model begin. The others are of a whole process.
_BY_MODEL = (
    "shardbag_feature_",
    "shardbag_load_seconds",
    "shardbag_model_",
    "shardbag_replicas",
    "shardbag_request",
    "shardbag_table_bytes",
    "shardbag_shard_load_failed",
    "shardbag_shard_request",
    "shardbag_shard_table_",
    "shardbag_shard_version",
    "shardbag_shard_wanted_version",
)


def now(metric: str, *matchers: str) -> str:
    model = ['model=~"$model"'] if metric.startswith(_BY_MODEL) else []
    selector = ", ".join(['namespace=~"$namespace"', 'job="$job"', *model, *matchers])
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
