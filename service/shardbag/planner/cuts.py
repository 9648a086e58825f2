"""Where to cut a table whose rows are not equally popular."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardbag.model.cost import ALL_LOOKUPS, lookups_before
from shardbag.model.schema import Table

RowRanges = list[range]
"""One part of a cut table: the rows that go to one shard."""

# A second range costs its shard a second kernel call, so this much imbalance is let stand.
TOLERANCE_PERCENT = 2


def rows_in(part: RowRanges) -> int:
    return sum(map(len, part))


def cut_in_order(sizes: Sequence[int]) -> list[RowRanges]:
    return [[range(*ends)] for ends in pairwise(accumulate(sizes, initial=0))]


def cut_by_traffic(table: Table, count: int) -> list[RowRanges]:
    """One range a part, with equal lookups as far as single rows allow, and unequal bytes."""
    cuts = [0]
    for left in range(count, 1, -1):
        done = lookups_before(table, cuts[-1])
        wanted = done + (ALL_LOOKUPS - done) // left
        # Every part needs a row.
        rows = range(cuts[-1] + 1, table.num_embeddings - left + 2)
        at = bisect_left(rows, wanted, key=lambda row: lookups_before(table, row))
        nearest = rows[max(at - 1, 0) : at + 1]
        cuts.append(min(nearest, key=lambda row: abs(lookups_before(table, row) - wanted)))
    return [[range(*ends)] for ends in pairwise([*cuts, table.num_embeddings])]


def cut_by_both(table: Table, sizes: Sequence[int]) -> list[RowRanges]:
    """Parts with exactly these numbers of rows, and lookups in proportion.

    Each gets some hot rows and some cold ones. Two halves of 100 rows whose first 20 take all the
    lookups are rows 10 to 59, and the rest. `k` parts have at most `2k - 1` ranges between them.
    """
    if not table.traffic:
        return cut_in_order(sizes)
    return _divide(table, [range(table.num_embeddings)], sizes)


def _divide(table: Table, part: RowRanges, sizes: Sequence[int]) -> list[RowRanges]:
    """Lay the rows in a ring, and slide a window of half the parts' rows to its share of lookups.

    On average over its positions the window has that share, so it does between its extremes.
    """
    if len(sizes) == 1:
        return [part]
    first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    total, width = sum(sizes), sum(first)
    wanted = _lookups(table, part) * width // total

    def excess(at: int) -> int:
        return _lookups(table, _window(part, at % total, width)) - wanted

    at = 0
    if abs(excess(at)) * 100 > wanted * TOLERANCE_PERCENT:
        starts = [total * i // len(sizes) for i in range(len(sizes))]
        under, over = min(starts, key=excess), max(starts, key=excess)
        while abs(over - under) > 1:
            middle = (under + over) // 2
            under, over = (middle, over) if excess(middle) < 0 else (under, middle)
        at = min(under, over, key=lambda at: abs(excess(at)))
    inside, outside = _window(part, at, width), _window(part, (at + width) % total, total - width)
    return _divide(table, inside, first) + _divide(table, outside, second)


def _window(part: RowRanges, at: int, width: int) -> RowRanges:
    """`width` of the part's rows from its `at`-th on, going round from its last to its first."""
    taken = []
    for rows in part * 2:
        taken.append(rows[max(at, 0) : max(at + width, 0)])
        at -= len(rows)
    return sorted(filter(None, taken), key=lambda rows: rows.start)


def _lookups(table: Table, part: RowRanges) -> int:
    return sum(lookups_before(table, r.stop) - lookups_before(table, r.start) for r in part)
