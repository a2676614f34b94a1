"""Reads environment variables, and the files that add to them."""

import io
import os
from pathlib import Path

from dotenv import load_dotenv

from fill_assets import secrecy
from fill_assets.errors import Refused, UsageError
from fill_assets.storage.files import read_typed_text


def load_env_file(folder: str | Path = ".") -> None:
    """Add a folder's `.env` to the environment; variables already set win."""
    if (path := Path(folder, ".env")).is_file():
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
