"""A job file: the options of `run` as TOML, which lie under those that its caller gives."""

import codecs
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from fill_assets.advice import Advice, Option
from fill_assets.environment import variable
from fill_assets.errors import UsageError
from fill_assets.names import nearest
from fill_assets.request import DATABASE_FILE_PREFIX, PARTS, SOURCES, URL, Declared, Request, RunOptions, only_of
from fill_assets.secrecy import redact
from fill_assets.settings import Settings

SETTINGS = tuple(setting.name for setting in fields(Settings))
_DATABASE_PASSWORD = re.compile(r"://[^/@]*:.*@|password\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class JobFile:
    path: Path
    """It is absolute."""
    values: Mapping[str, Any]
    """By their keys, with full paths."""

    @classmethod
    def read(cls, given: str | Path) -> "JobFile":
        typed = Path(given).expanduser()
        path = typed.parent.resolve() / typed.name
        values = _parsed(path)
        options = {option.name: option for option in (*Request.declared(), *RunOptions.declared())}
        for key, value in values.items():
            if key not in (known := [*SETTINGS, *options]):
                raise UsageError(f"{path} has the key {key}, which is no option. {nearest(key, known)}")
            if key in SETTINGS and not (isinstance(value, str) and value.strip()):
                raise UsageError(f"In {path}, {key} is empty or is not text. Give it in quotes, or leave it out.")
            _require_no_secret(path, key, value)
        return cls(path, {key: _beside(path.parent, key, options.get(key), value) for key, value in values.items()})

    def settings(self, given: Settings) -> Settings:
        """Those that are given win."""
        chosen: dict[str, Any] = {name: value or self.values.get(name) for name, value in asdict(given).items()}
        return replace(Settings(**chosen), workdir=chosen["workdir"] or self._default_workdir())

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `run`. One that is given replaces the file's, and so does a source of another kind."""
        given = {name: value for name, value in given.items() if value is not None}
        other_sources = [kind for kind in SOURCES if not only_of(kind, given)]
        is_source_given = len(other_sources) < len(SOURCES)
        replaced = {option.name for kind in other_sources for option in kind.declared() if is_source_given}
        own = {key: value for key, value in self.values.items() if key not in replaced and key not in SETTINGS}
        defaults: dict[str, Any] = {"name": self.path.stem, "recurring": True}
        if "call" in own and "call" not in given:
            defaults["module_dir"] = str(self.path.parent)
        return defaults | own | given

    def _default_workdir(self) -> str | Path:
        """It never depends on the current folder, or a job's runs would be spread over several."""
        folder = self.path.parent
        if (named := variable("FILL_WORKDIR")) is None:
            return folder / "fill-work" / self.path.stem
        if _from(folder, named) != _from(Path.cwd(), named):
            raise UsageError(
                f"FILL_WORKDIR is {named}, which could be in the current folder or beside {self.path}.",
                Advice("Make it a full path, or give {}.", Option("workdir")),
            )
        return named


def _parsed(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"There is no job file {path}. Correct its path.")
    content = path.read_bytes()
    try:
        is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(content.decode("utf-16" if is_utf_16 else "utf-8-sig"))
    except UnicodeDecodeError:  # A guess at its encoding could put other letters in the table.
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it.") from None


def _require_no_secret(path: Path, key: str, value: object) -> None:
    text = str(value)
    if key == "database" and _DATABASE_PASSWORD.search(text):
        remedy = Advice("Give it in PGPASSWORD or ~/.pgpass, or give the whole URL as {}.", Option("database"))
        raise UsageError(f"In {path}, database holds a password, and a job file holds no secret.", remedy)
    if redact(text) != text:
        raise UsageError(
            f"In {path}, {key} holds a secret ({redact(text)[:200]}), and a job file holds none.",
            "Leave it out, and give it in the environment.",
        )


def _beside(folder: Path, key: str, option: Declared | None, value: Any) -> Any:
    """The value, with any path in it taken from the file's folder."""
    if not (isinstance(value, str) and value.strip()):
        return value
    if key == "query" and value.strip().startswith("@"):
        return f"@{_from(folder, value.strip().removeprefix('@'))}"
    if key == "database":
        return _from(folder, DATABASE_FILE_PREFIX.sub("", value.strip()))
    is_path = key in ("workdir", "archive") or (option is not None and option.is_path)
    is_a_word = (key, value) == ("reads", PARTS) or (key == "profile" and not Path(_from(folder, value)).is_file())
    return _from(folder, value) if is_path and not is_a_word else value


def _from(folder: Path, path: str) -> str:
    return path if URL.match(path) else str(folder / Path(path).expanduser())
