"""The benchmark at a tiny size, so that it cannot rot. It compares the tables itself; no time is judged here."""

import subprocess
import sys

from tests.support.minio import REPOSITORY


def test_the_benchmark_runs_and_finds_the_same_table(tmp_path):
    size = ["--rows", "4000", "--keys", "200", "--chunks", "3", "--under", tmp_path]
    size += [f"--only={part}" for part in ("fill", "baseline", "upsert", "read")]  # `others` is `fill` at other sizes.
    done = subprocess.run([sys.executable, "-m", "benchmarks", *size], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the product's table equals") == 2
    assert sum(line.endswith(("met", "MISSED")) for line in done.stdout.splitlines()) == 15
