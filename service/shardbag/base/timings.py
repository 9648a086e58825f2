"""Where a call's time went, from what its context has noted."""

import time
from collections import defaultdict
from collections.abc import Mapping

from shardbag.base.context import CallContext, RoundTrip, Timings

_ORDER = (
    *("read", "retries", "network", "decode", "validate", "queue", "split"),
    *("router", "shards", "kernel", "merge", "finish", "other"),
)
_PLACES = {stage: place for place, stage in enumerate(_ORDER)}


def timings_of(context: CallContext) -> Timings:
    """Up to now. The stages add up to `seconds`, and `calls` divides the time spent waiting."""
    now = time.monotonic()
    stages = defaultdict(float, context.stage_seconds)
    trips, batch = context.round_trips, context.batch
    stages[context.stage] += (now if batch is None else batch.started) - context.stage_started
    if batch is not None:
        trips = trips + batch.round_trips
        for stage, seconds in batch.stage_seconds.items():
            stages[stage] += seconds
        stages[batch.stage] += now - batch.stage_started
    seconds = now - context.started
    # A shard times its stages without entering them, and leaves gaps.
    stages["other"] = 0.0
    stages["other"] = seconds - sum(stages.values())
    if stages["other"] < 1e-6:
        del stages["other"]
    calls = [_timings_of_call(trip, now) for trip in trips]
    return {"seconds": round(seconds, 6), "stages": in_order(stages), "calls": calls}


def _timings_of_call(trip: RoundTrip, now: float) -> Timings:
    """What a server has not reported is left out, never guessed."""
    stages, calls = {}, []
    if trip.answered_attempt_at > trip.started:
        stages["retries"] = trip.answered_attempt_at - trip.started
    if (reported := trip.reported) is not None:
        network = max(0.0, trip.ended - trip.answered_attempt_at - reported["seconds"])
        stages, calls = {**stages, "network": network, **reported["stages"]}, reported["calls"]
    return {
        **({} if trip.shard is None else {"shard": trip.shard}),
        "address": str(trip.address),
        "attempts": trip.attempts,
        "is_answered": bool(trip.answered_attempt_at),
        "seconds": round((trip.ended or now) - trip.started, 6),
        "stages": in_order(stages),
        "calls": calls,
    }


def in_order(stages: Mapping[str, float]) -> dict[str, float]:
    """As a lookup goes through them, to the microsecond."""
    names = sorted(stages, key=lambda name: _PLACES.get(name, len(_PLACES)))
    return {name: round(stages[name], 6) for name in names}


def slowest_shard_call(timings: Timings) -> Timings | None:
    """The longest call to the shard that took longest. A sliced lookup calls each many times."""
    by_shard: dict[int, float] = defaultdict(float)
    for call in timings["calls"]:
        by_shard[call["shard"]] += call["seconds"]
    calls: list[Timings] = timings["calls"]
    return max(calls, key=lambda call: (by_shard[call["shard"]], call["seconds"]), default=None)
