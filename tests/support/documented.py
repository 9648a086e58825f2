"""The model that the examples in the HTTP and gRPC manuals speak of, and their code."""

import re

from shardbag.model.schema import Table
from tests.support.cluster import ROOT
from tests.support.models import Reference, counting_rows

# Every column of row i holds i + 1.
DOCUMENTED = Reference(
    [
        Table("user", 10, 2, ("user",), "sum", sharding="table_wise"),
        Table("item", 8, 2, ("history",), "mean", sharding="row_wise"),
        Table("tag", 4, 1, ("tags",), "sum", True, sharding="data_parallel"),
    ],
    counting_rows,
)


def code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
