"""Which tables are worth a copy. The time is an argument."""

from shardbag.local.demand import Demand
from shardbag.model.model import Model
from shardbag.model.plan import Plan
from shardbag.model.schema import Schema, Table
from shardbag.request.features import make_options, make_request
from shardbag.request.pooled import Pooled

TABLES = (
    Table("ten", 10, 4, ("ten",), "sum"),
    Table("twelve", 12, 4, ("twelve",), "sum"),
    Table("hundred", 100, 4, ("hundred",), "sum"),
    Table("zch", 2, 4, ("zch",), "sum", ids="zch"),
)
MODEL = Model("id", "model", 1, "uid", Schema(TABLES), Plan(1, ()))


def ask(demand, *keys, bags=1, tables=None):
    options = make_options(None, tables=tables)
    request = make_request({key: [[0]] * bags for key in keys}, None, None, options)
    return demand.add(request.signature(), request, Pooled([], [], None, 1, [], {}))


def ranked(demand, now=0.0, held=()):
    sizes = {table.name: table.nbytes for table in MODEL.tables if table.can_be_copied}
    return [table.name for table in demand.rank(MODEL, held, now, sizes)]


def test_tables_are_ranked_by_bytes_saved_for_each_byte_held():
    ask(demand := Demand(), "hundred", "twelve", "ten")
    assert ranked(demand) == ["ten", "twelve", "hundred"]
    ask(demand, "hundred", bags=10)
    assert ranked(demand) == ["hundred", "ten", "twelve"]


def test_a_table_that_is_not_asked_for_or_cannot_be_copied_is_left_out():
    ask(demand := Demand(), "ten", "twelve", "zch", tables=["twelve", "zch"])
    assert ranked(demand) == ["twelve"]


def test_a_held_table_keeps_its_place_against_a_slightly_better_one():
    ask(demand := Demand(), "twelve", "ten")
    assert ranked(demand, held={"twelve"}) == ["twelve", "ten"]


def test_a_long_rest_does_not_erase_what_came_before():
    ask(demand := Demand(), "hundred", bags=100)
    ranked(demand)
    ask(demand, "ten")
    assert ranked(demand, now=3600) == ["hundred", "ten"]


def test_old_demand_fades_under_steady_use():
    ask(demand := Demand(), "hundred", bags=100)
    for now in range(0, 60, 10):
        ask(demand, "ten")
        order = ranked(demand, now)
    assert order == ["ten", "hundred"]


def test_only_new_keys_call_for_a_new_choice():
    demand = Demand()
    assert [ask(demand, *keys) for keys in (["ten"], ["ten"], ["zch"])] == [True, False, True]
    ranked(demand)
    assert not ask(demand, "ten")
