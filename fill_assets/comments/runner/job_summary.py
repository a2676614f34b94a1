"""The job's summary page on GitHub."""

import re
from collections.abc import Iterable

from fill_assets.engine.sections import Section, as_text
from fill_assets.environment import variable
from fill_assets.reporter import printable


def add_to_summary(title: str, sections: Iterable[Section]) -> None:
    """Inside a fence longer than any run of backticks in it, a comment's text stays text."""
    text = printable(as_text(sections)).strip()
    if text and (path := variable("GITHUB_STEP_SUMMARY")):
        fence = "```" + max(re.findall("`+", text), key=len, default="")
        with open(path, "a", encoding="utf-8") as summary:
            summary.write(f"## {title}\n\n{fence}text\n{text}\n{fence}\n\n")
