"""Holds a fill's scope against what was read. A row outside the read would pass for one that has nothing to fill."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Command, Option
from fill_assets.comments.record.scope import PlanScope
from fill_assets.engine.cells import decoded
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.errors import Refused
from fill_assets.request import SCOPE_COLUMNS

_SCOPES_NAMED = 5


def require_read(rows: TableRows, planned: Collection[PlanScope]) -> None:
    """Refuse a scope with a row that is in none of the planned dockets and agencies."""
    if PlanScope() in planned or not _has_a_row_outside(rows, planned):
        return
    named = sorted(planned)[:_SCOPES_NAMED]
    more = ", ..." if len(planned) > len(named) else ""
    raise Refused(
        f"Only the comments of {', '.join(map(str, named))}{more} have been read, and this fill covers other rows.",
        Advice(
            "Narrow it with {}, or run {} and {} for the rest. A staged read must then be staged again.",
            Option(named[0].kind, named[0].value),
            Command("plan"),
            Command("read"),
        ),
    )


def _has_a_row_outside(rows: TableRows, planned: Collection[PlanScope]) -> bool:
    read = {
        column: pa.array([scope.value for scope in planned if scope.kind == kind], pa.large_string())
        for kind, column in SCOPE_COLUMNS.items()
        if column in rows.state.arrow_schema.names
    }
    for index in rows.in_reach:
        for stored, positions in rows.in_scope(index):
            for at, cells in stored.rows(positions, list(read)):
                inside = np.zeros(len(at), bool)
                for column, values in read.items():
                    inside |= np.asarray(pc.is_in(decoded(cells[column]), values))
                if not inside.all():
                    return True
    return False
