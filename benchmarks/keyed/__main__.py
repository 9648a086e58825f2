"""Keyed tables: the cost of a lookup, of a key, of an import and of inserts."""

from benchmarks import harness
from benchmarks.keyed.lookups import lookups
from benchmarks.keyed.size import size

flags = harness.parser(__doc__)
flags.add_argument(
    "--keys", type=harness.positive(int), default=20_000_000, help="of the large table"
)
harness.run_parts("keyed", flags, {"lookups": lookups, "size": size})
