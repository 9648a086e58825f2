"""What lookups ask of each table, and from that, which tables are worth a copy."""

from collections import Counter
from collections.abc import Collection, Mapping

from shardbag.model.model import Model
from shardbag.model.schema import Table
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Signature

# Callers choose the signatures, so only this many are counted between two choices.
_MAX_SIGNATURES = 256
_HALF_LIFE_SECONDS = 10.0
# A held table is replaced only by a clearly better one, since fetching is not free.
_HELD_BONUS = 1.5


class Demand:
    """The reply bytes that a copy of each table would have saved lately.

    `add` is on the request path, so it only counts. `rank` turns the counts into bytes.
    """

    def __init__(self) -> None:
        self._bags: dict[Signature, float] = {}
        """For each key of such requests."""
        self._sequence_bytes: Counter[str] = Counter()
        self._saved: dict[str, float] = {}
        self._seen: set[int] = set()
        self._ranked_at = 0.0

    def add(self, signature: Signature, request: Request, answer: Pooled) -> bool:
        """Whether these keys are new, and so may change the choice."""
        for name, (rows, _) in answer.sequences.items():
            self._sequence_bytes[name] += rows.nbytes
        bags = request.num_bags / request.num_keys
        if (so_far := self._bags.get(signature)) is not None:
            self._bags[signature] = so_far + bags
            return False
        if len(self._bags) < _MAX_SIGNATURES:
            self._bags[signature] = bags
        keys = hash((signature.keys, signature.options.tables))
        if is_new := keys not in self._seen and len(self._seen) < _MAX_SIGNATURES:
            self._seen.add(keys)
        return is_new

    def rank(
        self, model: Model, held: Collection[str], now: float, sizes: Mapping[str, int]
    ) -> list[Table]:
        """The tables in use among `sizes`, by bytes saved for each byte held, best first."""
        # At most one halving, so that a rest does not erase what came before it.
        kept: float = 0.5 ** min((now - self._ranked_at) / _HALF_LIFE_SECONDS, 1)
        saved = {table.name: kept * self._saved.get(table.name, 0) for table in model.tables}
        for signature, bags in self._bags.items():
            value_bytes, only = (
                2 if signature.options.dtype == "fp16" else 4,
                signature.options.tables,
            )
            for key in (key for keys in signature.keys for key in keys):
                for table in model.schema.tables_of.get(key, ()):
                    if table.pooling != "none" and (only is None or table.name in only):
                        saved[table.name] += bags * table.embedding_dim * value_bytes
        for output in model.schema.outputs:
            saved[output.table.name] += self._sequence_bytes[output.name]
        self._bags, self._sequence_bytes = {}, Counter()
        self._saved, self._ranked_at = saved, now

        def worth(table: Table) -> float:
            return (
                saved[table.name] / sizes[table.name] * (_HELD_BONUS if table.name in held else 1)
            )

        used = [t for t in model.tables if saved[t.name] and t.name in sizes]
        return sorted(used, key=worth, reverse=True)
