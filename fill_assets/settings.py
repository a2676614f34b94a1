"""Where settings come from: flags, then the environment and `.env`, then defaults."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

from dotenv import load_dotenv

from fill_assets import secrecy
from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused, UsageError
from fill_assets.state.workdir import Sandbox, WorkDir
from fill_assets.storage.files import read_typed_text

DEFAULT_ARCHIVE = "s3://mirrulations"
ARCHIVE_ROOT = "raw-data"
HOLDER_VARIABLE = "SPICY_REGS_CATALOG_LOCK"
R2 = "R2_CATALOG_URI"
"""In place of a catalog's name: the catalog that the R2_CATALOG_ variables describe."""


def load_env_file() -> None:
    """Add the current directory's `.env` to the environment; variables already set win."""
    if (path := Path(".env")).is_file():
        try:
            load_dotenv(stream=io.StringIO(read_typed_text(path)), interpolate=False)
        except ValueError:
            raise Refused(".env has a character that no variable can hold. Remove it, or use a UTF-8 locale.") from None


def check_catalog_file() -> None:
    """Read `.pyiceberg.yaml` before pyiceberg does, whose own error would quote the line, secret and all."""
    folders = (variable("PYICEBERG_HOME"), os.path.expanduser("~"), ".")
    if path := next((p for folder in folders if folder and (p := Path(folder, ".pyiceberg.yaml")).is_file()), None):
        import strictyaml

        secrecy.learn_text(text := path.read_text("utf-8", "replace"))
        try:
            strictyaml.load(text)
        except strictyaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise Refused(
                f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}. Correct it."
            ) from None


def variable(name: str) -> str | None:
    """An environment variable; an empty one is unset."""
    return os.environ.get(name, "").strip() or None


def required(name: str, purpose: str) -> str:
    value = variable(name)
    if value is None:
        raise Refused(f"{name} is not set, and {purpose} needs it. Set it in the environment or in .env.")
    return value


def number(name: str, default: float) -> float:
    value = variable(name)
    try:
        return default if value is None else float(value)
    except ValueError:
        raise UsageError(f"{name} is {value!r}, expected a number. Correct or unset it.") from None


def default_table() -> str:
    return f"{variable('R2_CATALOG_NAMESPACE') or 'default'}.comments"


@dataclass(frozen=True)
class Settings:
    """What the caller stated. Whatever is None falls to the sandbox, the environment or the default, when used."""

    workdir: str | Path | None = None
    archive: str | None = None
    catalog: str | None = None
    table: str | None = None

    def work(self) -> WorkDir:
        return WorkDir.at(self._location())

    def sandbox(self) -> Sandbox | None:
        return WorkDir.named(self._location()).sandbox()

    def _location(self) -> str | Path:
        root = self.workdir or variable("FILL_WORKDIR")
        if root is None:
            raise UsageError("No work directory is named.", Advice("Pass {} or set FILL_WORKDIR.", Option("workdir")))
        return root

    def archive_location(self) -> str:
        sandbox = self.sandbox()
        location = self.archive or (sandbox.archive if sandbox else variable("FILL_ARCHIVE") or DEFAULT_ARCHIVE)
        return location if location.startswith("s3://") else str(Path(location).expanduser().resolve())

    def catalog_name(self) -> str | None:
        """The catalog's name in pyiceberg's configuration; None means the sandbox's, or else R2."""
        if not self.sandbox():
            return None if self.catalog == R2 else self.catalog or variable("FILL_CATALOG")
        if self.catalog:
            raise UsageError(
                f"{self.work().root} holds a sandbox, which has its own catalog.",
                Advice("Use another work directory for {} {}.", Option("catalog"), self.catalog),
            )
        return None

    def table_name(self) -> str:
        if sandbox := self.sandbox():
            return self.table or sandbox.table
        return self.table or variable("FILL_TABLE") or default_table()
