"""A work directory with its tables: which table a command is of, under which policy, and where its fills stand.

It imports neither DuckDB nor polars, so that `status` and `history` are quick.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from fill_assets import plugin
from fill_assets.advice import Advice, Option
from fill_assets.engine.context import Context
from fill_assets.engine.report import history, status
from fill_assets.environment import variable
from fill_assets.errors import FillError, Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import Reporter
from fill_assets.request import Request
from fill_assets.settings import R2, Settings
from fill_assets.state import fills
from fill_assets.state.journal import journals
from fill_assets.state.receipt import Prepared, all_prepared, whole_current
from fill_assets.state.workdir import WorkDir


@dataclass(frozen=True)
class Workspace:
    settings: Settings
    reporter: Reporter = field(default_factory=Reporter)
    catalog: Catalog | None = None
    """A program's own, in place of the one that the settings name."""
    variables: plugin.Variables = field(default_factory=dict)

    @cached_property
    def work(self) -> WorkDir:
        return self.settings.work()

    def status(self, name: str | None = None) -> status.Standing:
        found = status.standing(self.work, self.table_if_possible(name), name)
        return plugin.with_the_read(self.work, found, name) if plugin.is_used_in(self.settings) else found

    def history(self, state: TableState | None) -> list[history.PastFill]:
        """Given the table, it can tell of a rollback too."""
        return history.history(self.work, state)

    def table(self, name: str | None = None) -> TableState:
        """The table of the named fill, or else of the current one, as it is now."""
        return self._catalog_of(self._prepared(name)).load()

    def table_if_possible(self, name: str | None = None) -> TableState | None:
        prepared = self._prepared(name)
        self._settings_of(prepared)  # A flag that contradicts the fill is refused, and not passed over.
        try:
            return self._catalog_of(prepared).load() if journals(self.work) else None
        except FillError as error:
            self.reporter.warn(f"The table was not looked at, so this may be out of date. {error}")
            return None

    def _prepared(self, name: str | None = None, prepare_id: str | None = None) -> Prepared | None:
        """The named fill's last prepare, or the named prepare, or else the current one."""
        if name:
            return fills.named(self.work, name).last
        return all_prepared(self.work).get(prepare_id) if prepare_id else whole_current(self.work)

    def _context_of(self, prepared: Prepared | None) -> Context:
        """A journal may have been pulled without its receipt. Its table then tells whether it is of the archive."""
        catalog = self._catalog_of(prepared)
        if prepared:
            return self._context(catalog, plugin.is_for(prepared.receipt.request))
        return self._context(catalog, bool(journals(self.work)) and plugin.comments().is_its_table(catalog.load()))

    def _context(self, catalog: Catalog, of_the_archive: bool) -> Context:
        policy = plugin.policy_of(self.work, catalog, of_the_archive, self.variables)
        return Context(self.work, catalog, self.reporter, policy)

    def _context_to_prepare(self, request: Request) -> Context:
        catalog = self.catalog or plugin.catalog_of(self.settings_to_prepare(plugin.is_for(request)), self.variables)
        return self._context(catalog, plugin.is_for(request))

    def _catalog_of(self, prepared: Prepared | None) -> Catalog:
        settings = self._settings_of(prepared)
        return self.catalog or plugin.catalog_of(settings, self.variables)

    def _settings_of(self, prepared: Prepared | None) -> Settings:
        """A command that follows a prepare takes its catalog and table from the receipt."""
        if prepared is None:
            return self.settings_to_prepare()
        last = prepared.receipt
        table = self.catalog.table if self.catalog else self.settings.table
        for flag, given, kept in (("table", table, last.table), ("catalog", self.settings.catalog, last.catalog)):
            if given and kept and given != kept:
                raise Refused(
                    Advice("{} is {}, but the fill {} was made for {}.", Option(flag), given, last.fill_name, kept),
                    "Give that one, or use another work directory.",
                )
        return replace(self.settings, table=last.table, catalog=last.catalog or self.settings.catalog)

    def settings_to_prepare(self, of_the_archive: bool = False) -> Settings:
        """With the catalog and the table of the latest fill, where neither a flag nor a variable names them."""
        known = [(p.receipt.prepared_at, p.receipt.table, p.receipt.catalog) for p in all_prepared(self.work).values()]
        known += [(fill.started_at, fill.table, fill.catalog) for fill in fills.all_forgotten(self.work)]
        if not known or (of_the_archive and variable(R2)):
            return self.settings
        _, table, catalog = max(known, key=lambda fill: fill[0])
        return self._settings_or(table, catalog)

    def _settings_or(self, table: str, catalog: str | None) -> Settings:
        if variable("FILL_CATALOG") or self.settings.sandbox():
            catalog = None
        table = self.settings.table or variable("FILL_TABLE") or table
        return replace(self.settings, table=table, catalog=self.settings.catalog or catalog)
