"""DuckDB's UPDATE says what each drawn request means. A fill that ends well has left the table equal to it.

CASES=1000 runs more than the few that every test run has, and SEED chooses others.
"""

import json
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, backfill
from fill_assets.engine.commit.batch_writer import BatchWriter
from tests.support.world import World

CASES, SEED, SHARDS = int(os.environ.get("CASES", 40)), int(os.environ.get("SEED", 0)), 2
INT, TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema({"n": INT, "id": INT, "country": TEXT, "amount": INT, "label": TEXT, "note": TEXT})
SOURCE = pa.schema({"id": INT, "amount": INT, "label": TEXT})
RENAMED = {"id": "Ref", "amount": "Total", "label": "Title"}
AMOUNTS, LABELS = [None, None, 0, 9, 10], [None, None, "x", "Xy", "007"]
pytestmark = pytest.mark.filterwarnings("ignore::fill_assets.FillWarning")


def times_ten(amount):
    return None if amount is None else amount * 10


def label_of(country):
    return {"DE": "german"}.get(country)


def both(amount, country):
    return times_ten(amount), label_of(country)


async def both_by_name(amount, country):
    return None if amount is None and country != "DE" else {"label": label_of(country), "amount": times_ten(amount)}


@dataclass
class Value:
    """How one column gets its value: as the request says it, and as SQL over the row `t` and the source row `s`."""

    asked: object
    sql: str
    default_on_null: str = "refuse"
    reads_itself: bool = False


FROM_THE_ROW = {
    "amount": [
        Value("7", "7"),
        Value("NULL", "NULL", "blank"),
        Value("amount * 10", "t.amount * 10", reads_itself=True),
        Value("nullif(id, 2)", "nullif(t.id, 2)"),
        Value(times_ten, "t.amount * 10", reads_itself=True),
    ],
    "label": [
        Value("lower(label)", "lower(t.label)"),
        Value("country || '!'", "t.country || '!'"),
        Value("concat(label, '+')", "concat(t.label, '+')", reads_itself=True),
        Value(label_of, "CASE t.country WHEN 'DE' THEN 'german' END"),
    ],
}
FROM_ONE_CALL = {
    "amount": Value(both, "t.amount * 10", reads_itself=True),
    "label": Value(both, "CASE t.country WHEN 'DE' THEN 'german' END"),
}
BESIDE_A_SOURCE = {
    "amount": [
        Value("source.{amount}", "s.amount", "keep"),
        Value("greatest(source.{amount}::BIGINT, 9)", "greatest(s.amount, 9)"),
        Value("amount + source.{amount}::BIGINT", "t.amount + s.amount", reads_itself=True),
    ],
    "label": [Value("source.{label}", "s.label", "keep"), Value("upper(source.{label})", "upper(s.label)")],
}
IN_A_QUERY = {
    "amount": [
        Value("sum(id) OVER (PARTITION BY n)", "t.id", "keep"),
        Value("max(amount) OVER (PARTITION BY n) * 10", "t.amount * 10", "keep", reads_itself=True),
        Value("amount + 1", "t.amount + 1", "keep", reads_itself=True),
    ],
    "label": [Value("(SELECT min(country) FROM default.orders p WHERE p.n = o.n)", "t.country", "keep")],
}
"""Each depends on its own row in the end, so that a rival's deletes do not change what the fill means."""
SCOPES = [
    ({}, "true"),
    ({}, "true"),
    ({"where": {"country": "DE"}}, "t.country = 'DE'"),
    ({"where": {"country": ["DE ", "FR"]}}, "t.country IN ('DE ', 'FR')"),
    ({"filter": "n % 2 = 0 OR country IS NULL"}, "t.n % 2 = 0 OR t.country IS NULL"),
]


@dataclass
class Request:
    arguments: dict
    values: dict[str, Value]
    scope: str
    source: list[dict] | None = None
    overwrite: list[str] = field(default_factory=list)

    def on_null(self, column):
        return self.arguments.get("on_null") or self.values[column].default_on_null

    @property
    def may_add_up(self):
        if " OVER " in (query := self.arguments.get("query", "")) or "(SELECT" in query:
            return any(value.reads_itself for value in self.values.values())
        return any(value.reads_itself and column in self.overwrite for column, value in self.values.items())


class Oracle:
    """The table in DuckDB. `n` numbers its rows."""

    def __init__(self, rows):
        self.db = duckdb.connect()
        self.db.from_arrow(pa.Table.from_pylist(rows, SCHEMA)).create("t")

    def rows(self):
        return self.db.sql("FROM t ORDER BY n").to_arrow_table().to_pylist()

    def count(self, query):
        return self.db.sql(f"SELECT count(*) FROM ({query})").fetchall()[0][0]

    def work_out(self, request):
        """Make `new`: for each row in scope, each column's value, and whether the source rows of its key agree."""
        self.db.register("s", pa.Table.from_pylist(request.source or [{}], SOURCE))
        cells = (
            f"first({value.sql}) AS {column}, count(DISTINCT [{value.sql}]) = 1 AS {column}_agreed"
            for column, value in request.values.items()
        )
        self.db.execute(
            f"""CREATE OR REPLACE TABLE new AS SELECT t.n, {", ".join(cells)}
                FROM t JOIN s ON {"true" if request.source is None else "t.id = s.id"}
                WHERE {request.scope} GROUP BY t.n"""
        )

    def update(self, request):
        self.work_out(request)
        assignments = []
        for column in request.values:
            may_change = "true" if column in request.overwrite else f"t.{column} IS NULL"
            is_given = "true" if request.on_null(column) == "blank" else f"new.{column} IS NOT NULL"
            assignments.append(
                f"{column} = if({column}_agreed AND {may_change} AND {is_given}, new.{column}, t.{column})"
            )
        self.db.execute(f"UPDATE t SET {', '.join(assignments)} FROM new WHERE t.n = new.n")

    def adds_up(self, request):
        self.db.begin()
        self.update(request)
        once = self.rows()
        self.update(request)
        twice = self.rows()
        self.db.rollback()
        return once != twice

    def would_blank_unasked(self, request):
        self.work_out(request)
        return any(
            self.count(f"FROM t JOIN new USING (n) WHERE {c}_agreed AND t.{c} IS NOT NULL AND new.{c} IS NULL")
            for c in request.overwrite
            if request.on_null(c) == "refuse"
        )

    def matches_nothing(self, request):
        self.work_out(request)
        return not self.count("FROM new")


class Case:
    def __init__(self, seed, folder):
        self.random, self.numbers = random.Random(seed), iter(range(1000))
        self.has_unique_ids = self.random.random() < 0.7
        files = [self.new_rows() for _ in range(self.random.randint(1, 3))]
        self.world = World(folder).orders(*files, schema=SCHEMA)
        self.oracle = Oracle([row for file in files for row in file])
        self.rival_has_moved_rows = False

    def new_rows(self):
        pick = self.random.choice
        return [
            {
                "n": (n := next(self.numbers)),
                "id": n if self.has_unique_ids else pick([None, 0, 1, 2, 3]),
                "country": pick(["DE", "DE", "DE ", "FR", None]),
                "amount": pick(AMOUNTS),
                "label": pick(LABELS),
                "note": None,
            }
            for _ in range(self.random.randint(2, 5))
        ]

    def draw_request(self):
        pick, chance = self.random.choice, self.random.random
        columns = pick([["amount"], ["label"], ["amount", "label"]])
        scope, scope_sql = pick(SCOPES)
        request = Request(dict(scope), {}, scope_sql, overwrite=[column for column in columns if chance() < 0.6])
        kind = pick(["none", "none", "csv", "jsonl", "parquet", "arrow", "table", "query", "query"])
        if kind == "none":
            request.values = {column: pick(FROM_THE_ROW[column]) for column in columns}
            request.arguments |= {"set": {column: value.asked for column, value in request.values.items()}}
            request.arguments |= pick([{}, {"key": "id"}])
            if chance() < 0.3:
                request.values = {column: FROM_ONE_CALL[column] for column in columns}
                request.arguments |= {"set": {"amount, label": pick([both, both_by_name])}, "columns": columns}
        elif kind == "query" and chance() < 0.6:
            self.draw_query_of_the_table(request, columns)
        else:
            self.draw_source(request, kind, columns)
        if request.overwrite:
            request.arguments |= {"overwrite": request.overwrite, "on_null": pick([None, None, "keep", "blank"])}
        request.arguments |= {"batch_bytes": pick([1, 1 << 20]), "name": pick([None, None, "named"])}
        return request

    def draw_query_of_the_table(self, request, columns):
        request.values = {column: self.random.choice(IN_A_QUERY[column]) for column in columns}
        selected = ", ".join(f"{value.asked} AS {column}" for column, value in request.values.items())
        request.arguments |= {"query": f"SELECT n, {selected} FROM default.orders o", "key": "n"}

    def draw_source(self, request, kind, columns):
        pick = self.random.choice
        ids = [*self.random.sample(range(9), self.random.randint(3, 8)), *pick([[], [], [1], [0, 2]])]
        request.source = [{"id": key, "amount": pick(AMOUNTS), "label": pick(LABELS)} for key in ids]
        request.source = request.source[:2] * pick([0, 5]) + request.source[-1:] * pick([0, 5]) + request.source
        has_expressions = self.random.random() < 0.5
        headers = RENAMED if has_expressions and self.random.random() < 0.7 else {name: name for name in RENAMED}
        given = (
            pa.Table.from_pylist(request.source, SOURCE)
            .select(["id", *columns])
            .rename_columns([headers[name] for name in ("id", *columns)])
        )
        request.arguments |= {"values": self.saved(given, kind), "key": {"id": headers["id"]}}
        if kind == "query":
            request.arguments |= {"values": None, "query": "WITH s AS (FROM default.source) SELECT * FROM s"}
        if has_expressions:
            request.values = {column: pick(BESIDE_A_SOURCE[column]) for column in columns}
            request.arguments["set"] = {column: v.asked.format(**headers) for column, v in request.values.items()}
        else:
            request.values = {column: Value(None, f"s.{column}", "keep") for column in columns}

    def saved(self, given, kind):
        path = self.world.root / f"values.{kind}"
        if kind == "arrow":
            return given
        if kind in ("table", "query"):
            table = self.world.owner.create_table("default.source", given.schema)
            table.append(given)
            return table
        if kind == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in given.to_pylist()))
        else:
            (pyarrow.csv.write_csv if kind == "csv" else pq.write_table)(given, path)
        return path

    def rival(self):
        """Nothing that it does changes what the fill means."""
        rows = self.world.table.scan().to_arrow().to_pylist()
        row, step = self.random.choice(rows), self.random.choice(["update", "update", "delete", "compact"])
        if step == "compact":
            self.world.compact()
        elif step == "update":
            self.world.delete(row["n"], key="n")
            self.world.append([row | {"note": "seen"}])
            self.oracle.db.execute("UPDATE t SET note = 'seen' WHERE n = ?", [row["n"]])
        elif len(rows) > 1:
            self.world.delete(row["n"], key="n")
            self.oracle.db.execute("DELETE FROM t WHERE n = ?", [row["n"]])
        self.rival_has_moved_rows = True

    def fill(self, request):
        """Return the refusal, if there is one. The rival may come before any one build or commit."""
        step, calls_before = self.random.choice(["build", "commit"]), [self.random.choice([0, 0, 1, 99, 99])]
        original = getattr(BatchWriter, step)

        def after_the_rival(*arguments):
            if calls_before[0] == 0:
                self.rival()
            calls_before[0] -= 1
            return original(*arguments)

        try:
            with patch.object(BatchWriter, step, after_the_rival):
                backfill(self.world.table, workdir=self.world.work.root, **request.arguments)
        except FillError as refusal:
            return str(refusal)
        return None

    def run(self):
        """Yield the outcome of the request, and of each time that it is run again."""
        request, has_added_up = self.draw_request(), False
        for rerun in range(self.random.choice([1, 1, 2, 3])):
            if rerun and self.random.random() < 0.5:
                self.world.append(arrived := self.new_rows())
                self.oracle.db.from_arrow(pa.Table.from_pylist(arrived, SCHEMA)).insert_into("t")
            if rerun and not request.arguments["name"]:
                request.arguments["again"] = self.random.random() < 0.3
            adds_up, blanks = self.oracle.adds_up(request), self.oracle.would_blank_unasked(request)
            would_repeat = has_added_up and not request.arguments.get("again")
            idle_nulls = [
                c for c, value in request.values.items() if value.sql == "NULL" and c not in request.overwrite
            ]
            reasons = {
                "changes nothing": bool(idle_nulls),
                "on_null": blanks,
                "match": self.oracle.matches_nothing(request),
                "again=True": request.may_add_up and rerun > 0 and not request.arguments.get("again"),
            }

            refusal = self.fill(request)

            table = self.world.table.scan().to_arrow().sort_by("n").to_pylist()
            if refusal is None:
                did_nothing = request.may_add_up and rerun > 0 and request.arguments["name"]
                if not (did_nothing and table == self.oracle.rows()):
                    must_be_refused = blanks or (would_repeat and adds_up)
                    assert not must_be_refused, request
                    self.oracle.update(request)
                assert table == self.oracle.rows(), request
                has_added_up |= adds_up
                yield "filled"
            elif "unique key" in refusal:
                has_no_unique_key = "key" not in request.arguments or not self.has_unique_ids
                assert (request.may_add_up, self.rival_has_moved_rows, has_no_unique_key) == (True,) * 3, request
                yield "refused: unique key"
                return
            else:
                cause = next((word for word, holds in reasons.items() if holds and word in refusal), None)
                assert cause, f"the plain request {request} was refused: {refusal}"
                assert table == self.oracle.rows(), request
                yield f"refused: {cause}"


@pytest.mark.seeded
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.system
def test_a_fill_that_ends_well_equals_duckdbs_update(tmp_path, shard):
    outcomes = Counter()
    for seed in range(SEED + shard, SEED + CASES, SHARDS):
        try:
            outcomes.update(Case(seed, Path(tmp_path, str(seed))).run())
        except AssertionError as error:
            raise AssertionError(f"SEED={seed} CASES=1: {error}") from error
    print(dict(outcomes))
    assert 3 * outcomes["filled"] >= 2 * outcomes.total(), outcomes
