"""A sandbox with an invented table of orders, and a CSV file of values for it."""

import csv
import datetime as dt
import random
from decimal import Decimal

import pyarrow as pa
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import StringType

from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import Sandbox, WorkDir
from fill_assets.storage.files import write_record

TABLE, CHANNELS = "shop.orders", "channels.csv"
_ORDERS = 1_000
_SCHEMA = pa.schema(
    [
        pa.field("order_id", pa.int64(), nullable=False),
        ("country", pa.string()),
        ("email", pa.string()),
        ("placed_on", pa.date32()),
        ("total", pa.decimal128(9, 2)),
    ]
)


def build_orders(work: WorkDir) -> Catalog:
    """Orders partitioned by country, with two columns that were added after they were written."""
    draw, numbers = random.Random(0), range(1, _ORDERS + 1)
    rows = [
        (
            n,
            draw.choice(["DE", "FR", "US"]),
            f"Buyer{n}@Example.org",
            dt.date(2025, 1, 1) + dt.timedelta(n // 3),
            Decimal(draw.randrange(500, 20_000)) / 100,
        )
        for n in numbers
    ]
    with work.new_sandbox() as root:
        catalog = Catalog(TABLE, sandbox_root=str(root))
        catalog.client().create_namespace(TABLE.partition(".")[0])
        table = catalog.client().create_table(TABLE, _SCHEMA)
        table.update_spec().add_field("country", IdentityTransform()).commit()
        for country in sorted({row[1] for row in rows}):
            table.append(pa.table(list(zip(*(row for row in rows if row[1] == country), strict=True)), _SCHEMA))
        table.update_schema().add_column("channel", StringType()).add_column("email_lower", StringType()).commit()

        with (work.root / CHANNELS).open("x", newline="") as file:
            known = [(n, draw.choice(["web", "app", "store"])) for n in numbers if n % 50]
            csv.writer(file).writerows([("order_id", "channel"), *known, (7, "phone")])  # Order 7 is in conflict.
        write_record(work.sandbox_record, Sandbox(str(root), "", TABLE))
    return catalog
