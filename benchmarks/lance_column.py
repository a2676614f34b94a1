"""Lance, which writes only the new column, and verifies nothing. It needs pylance.

Usage: lance_column load|merge|expression DATASET ARGUMENT
"""

import sys

import lance
import pyarrow.dataset

from benchmarks.dataset import NEW_COLUMN

if __name__ == "__main__":
    step, folder, argument = sys.argv[1:]
    if step == "load":
        lance.write_dataset(pyarrow.dataset.dataset(argument), folder)
    elif step == "merge":
        held = lance.dataset(folder)
        values = pyarrow.dataset.dataset(argument).to_table()
        held.merge(
            values.set_column(0, "comment_id", values[0].cast(held.schema.field("comment_id").type)), "comment_id"
        )
    else:
        lance.dataset(folder).add_columns({"lowered": argument})
    added = {"merge": NEW_COLUMN, "expression": "lowered"}.get(step)
    if added and added not in lance.dataset(folder).schema.names:
        sys.exit(f"Lance has not added {added}.")
