"""Whether a fill would give a row the same values as in an earlier run, and the digest by which two runs compare."""

import hashlib
import sys

import duckdb

from fill_assets.engine.prepare.identity import Asked
from fill_assets.engine.sources.function.definition import modules_of, text_digest
from fill_assets.engine.sources.function.formula import Function
from fill_assets.engine.sources.function.loading import may_be_outdated
from fill_assets.engine.sources.sql.expression import Expression, varying_function
from fill_assets.engine.sources.values import Formula, Values
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import FromFile, FromTable, Request


def digest_of(state: TableState, values: Values, asked: Asked) -> str:
    """Of the request, the source, the functions' modules and the schema, with the columns that are to be added."""
    spec = values.spec
    request = [asked.fingerprint, asked.source_sha256, asked.formula_digests, spec.key, spec.version]
    schema = [spec.view(state).schema.as_struct().model_dump_json(), repr(state.name_mapping)]
    return hashlib.sha256(ascii([request, schema, duckdb.__version__]).encode()).hexdigest()[:32]


def why_unsteady(state: TableState, values: Values, request: Request) -> str | None:
    """Why two runs with the same digest may still differ."""
    if not isinstance(request.source, FromFile | FromTable | None) or values.is_own:
        return "nothing shows that its source is unchanged"
    expressions = [formula for formula in values.formulas.values() if isinstance(formula, Expression)]
    for text in filter(None, [values.spec.filter, *(expression.text for expression in expressions)]):
        if name := varying_function(text, state.arrow_schema.names):
            return f"{name} may give another value each time"
    return why_functions_unsteady(values)


def why_functions_unsteady(values: Values) -> str | None:
    """Why the digest may not be of the code that runs. Unlike an expression, its text does not settle that."""
    for column, formula in values.formulas.items():
        if not (isinstance(formula, Expression) or _shows_its_changes(formula)):
            return f"the function for {column} has no version, and is not one that a module's file defines"
        modules = modules_of(formula.caller.name, formula.caller.called) if isinstance(formula, Function) else ()
        if any(map(may_be_outdated, modules)):
            return f"the module of the function for {column} may have been edited after this process imported it"
    return None


def _shows_its_changes(formula: Formula) -> bool:
    """A closure, a bound argument or a notebook's variable can change while no text does."""
    if not isinstance(formula, Function):
        return False
    caller = formula.caller
    if caller.settings.version is not None:
        return True
    module, _, name = caller.name.partition(":")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is caller.called
    return is_importable and text_digest(caller.name, caller.called) is not None
