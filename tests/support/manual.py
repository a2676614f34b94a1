"""The manual's own examples, as a reader would run them."""

import os
import re
import sys
from pathlib import Path

from tests.support.minio import REPOSITORY


def blocks(page, *languages):
    """The fenced blocks of a page that are in these languages, in order, each as its language and its text."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def commands(page):
    return [line for _, block in blocks(page, "sh") for line in block.splitlines()]


[UI_COMMAND] = [command for command in commands("README.md") if " ui " in command]


def in_bash(script):
    """The tests are already under `uv run`, so here it only has to run what follows it."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return ["bash", "-ec", f'uv() {{ shift; "$@"; }}\n{script}']
