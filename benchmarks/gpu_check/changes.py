"""The parts that change a model under load: row updates, swaps, and both with `--gpu-memory`."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gpu_check.fleet import Fleet, run_command, start_fleet
from benchmarks.gpu_check.part import Check, Failed, Skipped, wait_until
from benchmarks.gpu_check.traffic import ChangingModel, Traffic
from shardbag.base.sizes import format_bytes

SWAPS = 10
# How often a shard samples its GPU's memory. It hands freed memory back within three samples.
_SAMPLE_SECONDS, _SAMPLES_TO_WAIT = 1.0, 8


def update_rows(check: Check) -> None:
    model, seconds = _model(check, 8 * 2**20), []
    with _under_load(check, model) as (_, traffic):
        for _ in range(3 if check.is_rehearsal else 20):
            # Several at once, so that rows are written while older versions still answer.
            version = max(model.update() for _ in range(3))
            published = time.monotonic()
            traffic.reach(version)
            seconds.append(time.monotonic() - published)
    median = round(statistics.median(seconds), 3)
    check.record(updates=version - 1, median_seconds_until_all_callers_have_it=median)


def swap_versions(check: Check) -> None:
    model, tick = _model(check, 32 * 2**20), 0.25 if check.is_rehearsal else _SAMPLE_SECONDS
    with _under_load(check, model) as (fleet, traffic):

        def used() -> int:
            if check.is_rehearsal:
                return sum(fleet.metric("shardbag_process_resident_memory_bytes"))
            # Each shard reports the whole GPU's.
            return max(fleet.metric("shardbag_shard_device_memory_used_bytes"))

        time.sleep(2 * tick)
        # A rehearsal holds each version twice, as a mapped file and as the GPU's copy.
        before, allowed, after_each = used(), model.nbytes // (1 if check.is_rehearsal else 2), []
        check.record(memory="resident" if check.is_rehearsal else "the GPU's", swaps=0)
        check.record(bytes_before=before, growth_allowed=allowed, bytes_after_each=after_each)
        for swaps in range(1, SWAPS + 1):
            traffic.reach(model.swap())
            after_each.append(used())
            check.record(swaps=swaps)
        _wait_for_one_version(fleet)
        for _ in range(_SAMPLES_TO_WAIT):
            time.sleep(tick)
            check.record(bytes_after=(after := used()))
            if after <= before + allowed:
                break
        else:
            raise Failed(
                f"memory grew by {format_bytes(after - before)} over {SWAPS} swaps "
                f"of a model of {format_bytes(model.nbytes)}"
            )


def bound_gpu_memory(check: Check) -> None:
    if not (fbgemm := check.machine["kernels"]["fbgemm"])["imports"]:
        raise Skipped(f"--gpu-memory needs FBGEMM for the host's rows, but {fbgemm['problem']}")
    model = _model(check, 8 * 2**20)
    # Each shard has half of the model, and room for one of the two large tables.
    limit = model.nbytes * 2 // 5
    option = f"--gpu-memory={limit}"
    plan = json.loads(run_command("plan", model.path, "--shards=2", option, "--json"))
    planned = [shard["gpu_bytes"] for shard in plan["shards"]]
    check.record(limit=limit, planned_gpu_bytes=planned)
    for shard in plan["shards"]:
        if {piece["device"] for piece in shard["pieces"]} != {"gpu", "host"}:
            raise Failed(f"the plan does not split shard {shard['shard']} between GPU and host")

    with _under_load(check, model, option) as (fleet, traffic):

        def is_as_planned() -> bool:
            check.record(gpu_row_bytes=(sizes := fleet.metric("shardbag_shard_gpu_row_bytes")))
            if max(sizes) > limit:
                raise Failed(f"the shards hold {sizes} bytes on the GPU, with {option}")
            return sizes == planned

        wait_until(is_as_planned, "the GPU holds what was planned")
        for publish in (model.update, model.swap, model.update, model.swap):
            traffic.reach(version := publish())
            is_as_planned()
            _wait_for_one_version(fleet)
            wait_until(is_as_planned, f"the GPU holds what was planned for version {version}")
            traffic.reach(version)


def _model(check: Check, size_in_a_rehearsal: int) -> ChangingModel:
    size = size_in_a_rehearsal if check.is_rehearsal else 192 * 2**20
    model = ChangingModel(check.scratch / check.name, size)
    check.record(model_bytes=model.nbytes)
    return model


@contextmanager
def _under_load(
    check: Check, model: ChangingModel, *arguments: str
) -> Iterator[tuple[Fleet, Traffic]]:
    callers, pause = (3, 0.03) if check.is_rehearsal else (6, 0.002)
    with start_fleet(check, model.path, *arguments) as fleet:
        with Traffic(model, fleet.address, callers, pause).running() as traffic:
            yield fleet, traffic
        check.record(answers_compared=traffic.answers)


def _wait_for_one_version(fleet: Fleet) -> None:
    name = "shardbag_shard_versions_held"
    wait_until(lambda: set(fleet.metric(name)) == {1}, "the shards have dropped old versions")
