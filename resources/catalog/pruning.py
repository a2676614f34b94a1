"""Which data files may hold given values, judged from their manifest entries alone. No I/O."""

from collections.abc import Callable, Mapping
from functools import cache, reduce

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue, And, BooleanExpression, In
from pyiceberg.expressions.visitors import _InclusiveMetricsEvaluator, expression_evaluator, inclusive_projection
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.typedef import StructProtocol

from resources.catalog.state import TableState


def may_hold(state: TableState, wanted: Mapping[str, pa.Array]) -> Callable[[DataFile], bool]:
    """Floats rule out no file, since bounds say nothing of NaN."""
    tests = [In(name, values.to_pylist()) for name, values in wanted.items() if not pa.types.is_floating(values.type)]  # type: ignore[call-arg,arg-type]
    condition: BooleanExpression = reduce(And, tests, AlwaysTrue())  # type: ignore[arg-type]
    by_bounds = _InclusiveMetricsEvaluator(state.schema, condition)

    @cache
    def by_partition(spec_id: int) -> Callable[[StructProtocol], bool]:
        spec = state.table.specs()[spec_id]
        fields = Schema(*spec.partition_type(state.schema_for_spec(spec_id)).fields)
        return expression_evaluator(fields, inclusive_projection(state.schema, spec)(condition), True)

    return lambda file: not tests or (by_partition(file.spec_id)(file.partition) and by_bounds.eval(file))
