"""The text of a query, as people write it. No I/O."""

import re

import duckdb

from fill_assets.engine.sources.query.result import ONE_SELECT
from fill_assets.errors import UsageError

_NOT_CODE = re.compile(r"""('[^']*'|"[^"]*")|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def statement(text: str) -> str:
    """Drop what precedes a statement's first word, and the semicolons after it, so that it can stand in brackets."""
    content, starts = _tokens(text)
    end = len(content)
    while starts and content.startswith(b";", starts[-1]):
        end = starts.pop()
    if not starts:
        raise UsageError("The query is empty.", ONE_SELECT)
    return content[starts[0] : end].decode().strip()


def on_one_line(text: str) -> str:
    """The query as it is shown."""
    return " ".join(_NOT_CODE.sub(lambda found: found[1] or " ", text).split())


def with_default_quoted(text: str) -> str:
    """Many catalogs have a namespace `default`, which is a reserved word in DuckDB."""
    content, starts = _tokens(text)
    for start in reversed(starts):
        if content.startswith(b"default.", start):
            content = content[:start] + b'"default"' + content[start + len(b"default") :]
    return content.decode()


def _tokens(text: str) -> tuple[bytes, list[int]]:
    """The text's bytes, and where each of its tokens begins in them."""
    return text.encode(), [start for start, _ in duckdb.tokenize(text)]
