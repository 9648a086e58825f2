"""A router's report on its shards, as text. The debug page has the same rules, in JavaScript."""

from collections.abc import Sequence
from typing import Any

from shardbag import native
from shardbag.base.sizes import format_bytes
from shardbag.cli.render.text import in_columns, printable
from shardbag.model.line import Run
from shardbag.model.plan import Piece

_HEADINGS = ["shard", "address", "state", "versions", "rows held", "device", "kernel"]
_RUNS_SHOWN = 4

_Fields = dict[str, Any]


def lost_slots(status: _Fields) -> set[int]:
    live = {each["status"]["slot"] for each in status["replicas"] if each["state"] == "serving"}
    return set(range(status["num_shards"])) - live


def describe_status(status: _Fields, pieces: Sequence[Piece]) -> list[str]:
    """`pieces` are needed only if a slot is lost."""
    lines, latest, lost = [], _latest_status(status), lost_slots(status)
    replicas = sorted(status["replicas"], key=lambda each: (not _slot(each), _slot(each) or ()))
    if status["is_root"]:
        rows = [_model_row(model, status["default_model"]) for model in status["models"]]
        lines += [*in_columns([["model", "version", "problem"], *rows]), ""]
    if status["version"]:
        lines.append(
            f"Model {status['model_name']!r}, version {status['version']}{_pin(status, latest)}, "
            f"on {status['num_shards']} shard(s), plan {status['plan_id']}; "
            f"row kernels: {status['native'] or 'numpy'} on the router, "
            f"{native.IMPLEMENTATION} here"
        )
    lines += in_columns([_HEADINGS, *map(_row, replicas)])
    lines += _lines_of_versions(latest["lines"]) if latest else []
    lines += [
        _with_address(each["address"], each["problem"]) for each in replicas if each["problem"]
    ]
    if tables := _tables_with_lost_rows(pieces, lost):
        lines.append(f"Tables with rows that no shard serves: {', '.join(map(repr, tables))}")
    if not status["problem"] and (reasons := _why_degraded(status, lost)):
        lines.append(f"{'Incomplete' if lost else 'Degraded'}: {'; '.join(reasons)}")
    return list(map(printable, lines))


def _with_address(address: str, problem: str) -> str:
    return problem if problem.startswith(address) else f"{address}: {problem}"


def _why_degraded(status: _Fields, lost: set[int]) -> list[str]:
    reasons = [f"no replica of shard {slot} is answering" for slot in sorted(lost)]
    for replica in status["replicas"]:
        if replica["state"] != "serving":
            reasons.append(f"{replica['address']} is {replica['state']}")
        elif replica["problem"]:
            reasons.append(f"{replica['address']} has a problem")
    models = status["models"] if status["is_root"] else []
    return reasons + [f"model {each['name']!r} has a problem" for each in models if each["problem"]]


def _tables_with_lost_rows(pieces: Sequence[Piece], lost: set[int]) -> list[str]:
    """Pieces of a table that start at the same row are copies."""
    reachable = {(piece.table, piece.start) for piece in pieces if piece.shard not in lost}
    return list(dict.fromkeys(p.table for p in pieces if (p.table, p.start) not in reachable))


def _latest_status(status: _Fields) -> _Fields | None:
    """Of the shard that has seen the model directory's latest state."""
    ours = [each["status"] for each in status["replicas"] if each["state"] != "foreign"]
    return max(
        (each for each in ours if each and each["activation"]),
        key=lambda each: (each["activation"]["epoch"], each["activation"]["version"]),
        default=None,
    )


def _pin(status: _Fields, latest: _Fields | None) -> str:
    if latest is None or not latest["activation"]["is_pinned"]:
        return ""
    if (pinned := latest["activation"]["version"]) == status["version"]:
        return " (pinned)"
    return f" ({pinned} is pinned, but not served yet)"


def _lines_of_versions(lines: list[_Fields]) -> list[str]:
    """One line that nobody keeps is the usual case, and needs no words."""
    if len(lines) < 2 and not any(line["is_kept"] for line in lines):
        return []
    parts = [
        _runs_in_short(list(zip(line["runs"][::2], line["runs"][1::2], strict=True)))
        + (" (kept)" if line["is_kept"] else "")
        for line in sorted(lines, key=lambda line: line["runs"])
    ]
    return [f"Lines of versions: {'; '.join(parts)}"]


def _held_in_short(versions: list[_Fields]) -> str:
    by_state: dict[str, list[Run]] = {}
    for held in versions:
        runs = by_state.setdefault("withdrawn" if held["is_withdrawn"] else held["state"], [])
        number = held["version"]
        runs.append((runs.pop()[0] if runs and number <= runs[-1][1] + 1 else number, number))
    return "; ".join(
        _runs_in_short(runs) + ("" if state == "ready" else f" ({state})")
        for state, runs in by_state.items()
    )


def _runs_in_short(runs: list[Run]) -> str:
    if len(runs) <= _RUNS_SHOWN:
        return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
    count = sum(last - first + 1 for first, last in runs)
    return f"{count} versions from {runs[0][0]} to {runs[-1][1]}"


def _model_row(model: _Fields, default: str) -> list[str]:
    name = printable(model["name"]) + (" (default)" if model["name"] == default else "")
    return [name, str(model["version"] or "-"), model["problem"]]


def _slot(replica: _Fields) -> tuple[int, int] | None:
    shard = replica["status"] or replica["last_seen"]
    return (shard["slot"], shard["num_shards"]) if shard else None


def _row(replica: _Fields) -> list[str]:
    place = f"{slot[0]}/{slot[1]}" if (slot := _slot(replica)) else "?"
    start = [place, replica["address"], replica["state"]]
    if (shard := replica["status"]) is None:
        return [*start, "", "", "", ""]
    size = sum(held["table_bytes"] for held in shard["versions"])
    held = [_held_in_short(shard["versions"]), format_bytes(size) if shard["model_id"] else ""]
    return [*start, *held, shard["device"], shard["kernel"]]
