"""Internal: the three proofs that a row of the table is one that a commit wrote, in the order they are tried.

1. `position`: the row is still where the commit put it.
2. `unique_key`: it has moved, and its key was on no other row then and is on no other row now. `identifier`
   then tries the table's identifier fields as the key.
3. `likeness`: it has moved, and it equals the commit's row in every column that no later fill has changed.

On format v3 a moved row is known by its `row_id` instead, and the second and third proofs are not tried.

Equal filled values prove nothing, and neither do equal counts. An undo never changes a row that no proof covers.
"""
