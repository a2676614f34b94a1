"""Finds the rows of a batch that are no longer where it wrote them, by key, version and filled cells.

Where several live rows fit and it would matter which is taken, the batch's own snapshot tells them apart, or else
nothing is undone. Digests only find a row: the cells themselves are compared before it is changed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import Mask, single
from fill_assets.engine.digest import Digests, digest_cells, digest_together, joined
from fill_assets.engine.journal.difference import file_digests, only_in
from fill_assets.engine.journal.states import Line
from fill_assets.engine.prepare.candidates import column_bit
from fill_assets.engine.prepare.fill_file import is_changed
from fill_assets.engine.spec import FILE, HELD, POSITION, FillSpec
from fill_assets.engine.write.reversal import changed_since, listed, partners
from resources.catalog.positions import Indices, from_indices
from resources.catalog.rows import read_rows
from resources.catalog.state import TableState
from resources.errors import Refused
from resources.workers import in_order


@dataclass(frozen=True)
class _Found:
    """Rows of one snapshot, in the order of their files and positions, with digests of their cells."""

    state: TableState
    files: Indices
    """Indices into the snapshot's data files."""
    positions: Indices
    identities: Digests
    cells: list[Digests]

    def whole_rows(self, wanted: Mask) -> Digests:
        """The digests of every column of the wanted rows; 0 for the others."""
        digests, files = np.zeros(len(wanted), np.uint64), list(self.state.data_files.values())
        for index in np.unique(self.files[wanted]):
            here = wanted & (self.files == index)
            digests[here] = file_digests(self.state, files[index], from_indices(self.positions[here]))
        return digests


def find_moved(state: TableState, commit: Line, spec: FillSpec, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """For each data file, those of the turned-round changes `rows` that are in it, by their positions there."""
    ours = digest_together([single(rows[name]) for name in spec.identity], rows.num_rows)
    then = state.at(commit.snapshot_after)
    places = only_in(state, then) if then else {p: state.live(p) for p in state.data_files if p not in commit.new_files}
    found = _scan(state, places, spec, ours, spec.columns)
    earlier = _scan(then, only_in(then, state), spec, ours, ()) if then else None

    contested = _repeated(ours, found.identities, earlier.identities if earlier else ours)
    whole = found.whole_rows(among(found.identities, contested))
    chosen, free = np.full(rows.num_rows, -1), np.ones(len(whole), bool)
    if earlier and len(contested):
        _by_the_old_snapshot(earlier, rows, contested, whole, chosen, free)
    unclear = _by_the_filled_cells(found, rows, spec, ours, whole, chosen, free)
    if (missing := (chosen < 0) & ~unclear).any():
        raise changed_since(commit.batch, rows.filter(missing), spec.key)
    if unclear.any():
        raise Refused(
            f"{int(unclear.sum()):,} rows of batch {commit.batch} cannot be told from other rows with the same key and "
            f"values: {listed(rows.filter(unclear), spec.key)}. Nothing was undone. Repair them by hand."
        )
    order, paths = np.argsort(chosen), list(state.data_files)
    for index in np.unique(files := found.files[chosen[order]]):
        here = order[files == index]
        yield (
            paths[index],
            rows.drop_columns(FILE).take(here).set_column(0, POSITION, pa.array(found.positions[chosen[here]])),
        )


def among(digests: Digests, others: Digests) -> Mask:
    return pl.Series(digests).is_in(pl.Series(others).implode()).to_numpy()


def _scan(
    state: TableState, places: dict[str, BitMap], spec: FillSpec, ours: Digests, columns: tuple[str, ...]
) -> _Found:
    """The rows at `places` that have the key and version of one of ours."""
    known = np.unique(ours)

    def scan_file(item: tuple[int, str]) -> list[list[Digests]]:
        pieces = []
        for at, batch in read_rows(state, state.data_files[item[1]], places[item[1]], [*spec.identity, *columns]):
            identities = digest_together([batch[name] for name in spec.identity], len(at))
            hit = np.flatnonzero(among(identities, known))
            cells = [digest_cells([(n, batch[name].take(hit))], len(hit)) for n, name in enumerate(columns)]
            pieces.append([np.full(len(hit), item[0], np.uint64), at[hit].astype(np.uint64), identities[hit], *cells])
        return pieces

    files = [item for item in enumerate(state.data_files) if item[1] in places]
    pieces = [piece for of_file in in_order(scan_file, files) for piece in of_file]
    file, position, identities, *cells = (joined(piece[n] for piece in pieces) for n in range(3 + len(columns)))
    return _Found(state, file.astype(np.int64), position.astype(np.int64), identities, cells)


def _repeated(*sides: Digests) -> Digests:
    return joined(side[pl.Series(side).is_duplicated().to_numpy()] for side in sides)


def _by_the_old_snapshot(
    earlier: _Found, rows: pa.Table, contested: Digests, whole: Digests, chosen: Indices, free: Mask
) -> None:
    """A live row that equals a row of that snapshot on every column is that row, be it the batch's or not."""
    wanted, numbers = among(earlier.identities, contested), {path: n for n, path in enumerate(earlier.state.data_files)}
    files = single(rows[FILE])
    indices = np.array([numbers.get(path, -1) for path in files.dictionary.to_pylist()])[files.indices.to_numpy()]
    owner = partners((earlier.files << 32) + earlier.positions, (indices << 32) + rows[POSITION].to_numpy())
    order = np.flatnonzero(wanted)[np.argsort(owner[wanted] < 0, kind="stable")]  # The batch's rows choose first.
    taken = partners(earlier.whole_rows(wanted)[order], whole)
    free[taken[taken >= 0]] = False
    chosen[owner[order][owner[order] >= 0]] = taken[owner[order] >= 0]


def _by_the_filled_cells(
    found: _Found, rows: pa.Table, spec: FillSpec, ours: Digests, whole: Digests, chosen: Indices, free: Mask
) -> Mask:
    """Match the rows that are left. Return those for which the choice would be a guess."""
    count, unclear = rows.num_rows, np.zeros(rows.num_rows, bool)
    masks = np.bitwise_or.reduce([is_changed(rows, name) * column_bit(n) for n, name in enumerate(spec.columns)])
    filled, restored = (
        digest_cells(enumerate(single(rows[prefix + name]) for name in spec.columns), count) for prefix in (HELD, "")
    )
    for mask in sorted(np.unique(masks[chosen < 0]).tolist(), key=lambda mask: -mask.bit_count()):
        left, right = np.flatnonzero((masks == mask) & (chosen < 0)), np.flatnonzero(free)
        wanted = ours[left] + filled[left]
        offered = sum((c[right] for n, c in enumerate(found.cells) if mask >> n & 1), found.identities[right])
        sides = [
            pl.DataFrame({"fit": fit, "kind": kind}).group_by("fit").agg(rows=pl.len(), kinds=pl.col("kind").n_unique())
            for fit, kind in ((wanted, restored[left]), (offered, whole[right]))
        ]
        guesses = (
            sides[0]
            .join(sides[1], on="fit")
            .filter(pl.col("kinds_right") > 1, (pl.col("rows_right") > pl.col("rows")) | (pl.col("kinds") > 1))
        )
        unclear[left] = among(wanted, guesses["fit"].to_numpy())
        taken = partners(wanted, offered)
        chosen[left[taken >= 0]] = right[taken[taken >= 0]]
        free[right[taken[taken >= 0]]] = False
    return unclear
