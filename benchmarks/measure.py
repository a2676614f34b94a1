"""Runs one whole command and measures it from outside."""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PRODUCT = [str(Path(sys.executable).with_name("fill-comment-fields"))]
_REPOSITORY = Path(__file__).parents[1]
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    rss: int
    """The peak of the whole process tree's resident size."""
    spill: int
    written: int
    was_stopped: bool = False
    """At its time limit, so that it would have taken longer than `seconds`."""


def module(name: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{name}"]


def size_of(folder: Path | None) -> int:
    sizes = {}  # By inode, since a file may have two names.
    for parent, _, names in os.walk(folder) if folder else ():
        for name in names:
            with suppress(FileNotFoundError):
                found = os.stat(os.path.join(parent, name))
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


class Bench:
    """Keeps each measurement by name, printing it as it is made."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self.results: dict[str, Measured] = {}
        print(f"{'':44}{'seconds':>9}{'CPU s':>9}{'RSS MB':>9}{'spill MB':>10}{'written MB':>12}", flush=True)

    def run(
        self,
        name: str,
        command: Sequence[object],
        environment: Mapping[str, str] | None = None,
        *,
        spill: Path | None = None,
        output: Path | None = None,
        limit: float = math.inf,
    ) -> Measured:
        before, peaks, done, stopped = size_of(output), [0, 0], threading.Event(), threading.Event()
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("FILL_", "R2_"))}
        ours |= {"PYTHONPATH": str(_REPOSITORY), **(environment or {})}
        with self._log.open("ab") as log:
            started = time.perf_counter()
            process = psutil.Popen(
                list(map(str, command)), env=ours, cwd=self._log.parent, stdout=log, stderr=subprocess.STDOUT
            )

        def sample() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                with suppress(psutil.Error, OSError):
                    tree = [process, *process.children(recursive=True)]
                    peaks[0] = max(peaks[0], _high_water(process.pid), sum(p.memory_info().rss for p in tree))
                    if time.perf_counter() - started > limit:
                        stopped.set()
                        process.kill()
                peaks[1] = max(peaks[1], size_of(spill))

        sampler = threading.Thread(target=sample)
        sampler.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        done.set()
        sampler.join()
        if status and not stopped.is_set():
            sys.exit(f"{name} failed:\n{self._log.read_text()[-3000:]}")
        cpu_seconds, written = usage.ru_utime + usage.ru_stime, size_of(output) - before
        return self.keep(name, Measured(seconds, cpu_seconds, peaks[0], peaks[1], written, was_stopped=bool(status)))

    @contextmanager
    def here(self, name: str) -> Iterator[None]:
        """Measure a block of this process, for a cost that a command's start would hide."""
        started, cpu = time.perf_counter(), time.process_time()
        yield
        self.keep(name, Measured(time.perf_counter() - started, time.process_time() - cpu, 0, 0, 0))

    def keep(self, name: str, result: Measured) -> Measured:
        self.results[name] = result
        megabytes = f"{result.rss / 1e6:9.0f}{result.spill / 1e6:10.0f}{result.written / 1e6:12.1f}"
        seconds = f"over {result.seconds:.0f}" if result.was_stopped else f"{result.seconds:.1f}"
        print(f"{name:44}{seconds:>9}{result.cpu_seconds:9.1f}{megabytes}", flush=True)
        return result


def _high_water(pid: int) -> int:
    """Linux's own record of the peak. The one that wait4 gives would include this process's, from before the exec."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines() if psutil.LINUX else []
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")), 0)
