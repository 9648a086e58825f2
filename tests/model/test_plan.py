"""What a plan says of each table."""

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table

SCHEMA = Schema((Table("t", 8, 4, ("f",), "sum"),))


@pytest.mark.parametrize(
    ("places", "sharding"),
    [
        ([(0, 8, 1)], "table_wise"),
        ([(0, 8, 0), (0, 8, 1)], "data_parallel"),
        ([(3, 8, 0), (0, 3, 1)], "row_wise"),
        ([(0, 3, 0), (3, 8, 0)], "row_wise"),
    ],
)
def test_a_plan_states_how_it_holds_a_table(places, sharding):
    pieces = [Piece("t", *place) for place in places]
    plan = Plan(2, tuple(pieces))
    plan.check(SCHEMA)
    assert plan.tables == {"t": (sharding, pieces)}


def test_a_plan_that_leaves_a_table_out_is_refused():
    with pytest.raises(InvalidModel, match=r"table 't' once, .* row ranges are \[\]"):
        Plan(2, ()).check(SCHEMA)
