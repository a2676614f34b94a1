"""The examples of the guide to job files, as they are written."""

import shlex
from pathlib import Path

import dagster as dg
import pyarrow as pa

from tests.support.manual import blocks, commands

PAGE = "docs/guides/job-files.md"
FLIGHTS = pa.schema({"id": pa.int64(), "origin": pa.string(), "dest": pa.string(), "route": pa.string()})


def test_one_job_is_run_from_the_shell_python_and_dagster_and_taken_back(world, cli):
    def typed(command):
        code, output = cli(*shlex.split(command)[1:])
        assert code == 0, output

    world.owner.create_namespace("air")
    world.name = "air.flights"
    world.create([{"id": 1, "origin": "JFK", "dest": "LAX"}], schema=FLIGHTS)
    Path("route.toml").write_text(blocks(PAGE, "toml")[0][1])
    run, undo_since, undo = commands(PAGE)
    in_python, in_dagster = (code for _, code in blocks(PAGE, "python"))

    typed(run)
    world.append([{"id": 2, "origin": "EWR", "dest": "SFO"}])
    exec(in_python, {"table": world.table})
    world.append([{"id": 3, "origin": "LGA", "dest": "ORD"}])
    exec(in_dagster, names := {})
    dg.Definitions.validate_loadable(defs := names["defs"])
    scheduled = defs.resolve_job_def(defs.resolve_schedule_def("keep_route_filled").job_name)
    assert scheduled.execute_in_process().success
    assert world.column("route") == ["JFK-LAX", "EWR-SFO", "LGA-ORD"]

    typed(undo_since.replace("2026", "2999"))
    assert None not in world.column("route")
    typed(undo_since.replace("2026", "2001"))
    assert world.column("route") == [None] * 3
    typed(undo)
