"""The README's own commands, as bash runs them in a clone."""

import os
import re
import sys
from pathlib import Path

from tests.support.minio import REPOSITORY

README = (REPOSITORY / "README.md").read_text()
COMMANDS = [line for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) for line in block.splitlines()]
[UI_COMMAND] = [command for command in COMMANDS if " ui " in command]


def in_bash(script):
    """The tests are already under `uv run`, so here it only has to run what follows it."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return ["bash", "-ec", f'uv() {{ shift; "$@"; }}\n{script}']
