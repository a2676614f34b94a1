"""The benchmark at a tiny size, so that it cannot rot. It compares the tables itself; no time is judged here."""

import sys

import pytest

from benchmarks import __main__ as benchmark
from benchmarks import formats_suite, measure, read_suite, targets
from benchmarks.__main__ import Part


@pytest.fixture
def in_process(monkeypatch, cli, tmp_path):
    """The product's commands run in this process, which spares each its start-up. Its rivals run as they would."""
    outside = measure.Bench.run

    def run(bench, name, command, environment=None, **measured):
        if command[0] != measure.PRODUCT[0] or name == "--help":
            return outside(bench, name, command, environment, **measured)
        with monkeypatch.context() as settings:
            for variable, value in (environment or {}).items():
                settings.setenv(variable, value)
            code, output = cli(*command[1:])
        assert code == 0, output
        bench.results[name] = measure.Measured(1, 1, 1, 1, 1)
        return bench.results[name]

    monkeypatch.setattr(measure.Bench, "run", run)
    monkeypatch.setattr(read_suite, "_quietly", cli)
    printed = []
    monkeypatch.setattr("builtins.print", lambda *words, **_: printed.extend(words))
    return printed


@pytest.mark.parametrize(
    ("parts", "compared", "judged"),
    [
        (["fill", "review", "baseline", "column", "compactor"], 2, 13),
        (["files", "latency", "read", "sources"], 0, 10),
        (["function", "filter", "batches", "size", "rivals", "repeats"], 1, 9),
        (["query", "job", "waiting"], 1, 9),
    ],
)
def test_the_benchmark_runs_and_finds_the_same_tables(tmp_path, in_process, minio, parts, compared, judged):
    size = {"rows": 4000, "keys": 50, "chunks": 2, "files": 1, "batches": 1, "under": tmp_path}
    benchmark.main(**size, only=list(map(Part, parts)), svg=tmp_path / "plot.svg" if "fill" in parts else None)
    lines = "\n".join(in_process).splitlines()
    assert sum("the product's table equals" in line for line in lines) == compared
    assert sum(line.endswith(("met", "MISSED")) for line in lines) == judged


def test_the_benchmark_of_formats_checks_five_tables_and_finds_chunks_copied(tmp_path, in_process):
    benchmark.main(rows=4000, under=tmp_path, only=[Part.formats])
    lines = "\n".join(in_process).splitlines()
    assert lines.count("-- chunks were copied in 1 of 1 files") == 3
    assert [line.split()[2] for line in lines if "rows are right" in line] == ["4,000"] * 3 + ["3,920"] * 2
    assert sum(line.startswith("one column") for line in lines) == 4


def test_a_rival_is_stopped_at_its_limit_and_its_figures_say_so(tmp_path, capsys):
    bench, label = measure.Bench(tmp_path / "log"), formats_suite.V3
    bench.keep(formats_suite.RUN + label, measure.Measured(0.01, 0, 0, 0, 0))
    bench.run(formats_suite.MERGE + label, [sys.executable, "-c", "import time; time.sleep(600)"], limit=0.1)
    [(_, figure, _, verdict)] = [row for row in targets.judge(bench.results, 1, 1, 1, 1) if "MERGE" in row[0]]
    assert (" over " in capsys.readouterr().out, figure.split()[0], verdict) == (True, "over", "met")
