"""The lock of a workstation, which cannot join the group: the writers are disabled instead.

Each change is recorded before it is made, and struck out once it is put back, so both directions can be run again.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from fill_assets.advice import Advice, Command
from fill_assets.errors import FillError, Refused
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now, read_record, write_record
from resources.compaction import Compaction, Setting
from resources.github import GitHub, Workflow, require_writers
from resources.policy import WORKSTATION, Taken

Say = Callable[[str], None]


@dataclass
class Record(Taken):
    since: str
    repository: str
    table: str
    disabled: list[Workflow] = field(default_factory=list)
    compaction: Setting | None = None

    def __str__(self) -> str:
        return (
            f"The lock {self.holder} on {self.table}, taken at {self.since}, is {self.state}.\n"
            f"Workflows of {self.repository} to enable again: {', '.join(w.name for w in self.disabled) or 'none'}.\n"
            f"Compaction to restore: {self.compaction.state if self.compaction else 'no'}."
        )


def show(work: WorkDir) -> Record | None:
    return read_record(work.lock_record, Record) if work.lock_record.exists() else None


def acquire(work: WorkDir, table: str, say: Say) -> Record:
    with work.exclusive(work.lock_record.parent):
        record = show(work)
        if record is None or record.state == "released":
            record = Record(f"{WORKSTATION}{secrets.token_hex(6)}", "acquiring", now(), GitHub().repository, table)
        if record.table != table:
            raise Refused(
                f"This work directory has a lock on {record.table}, not {table}.",
                Advice("Run {} first.", Command("lock release")),
            )
        github, compaction = GitHub(record.repository), Compaction(table)
        writers = github.writers()
        require_writers(writers, github.repository)
        compaction.setting()  # A bad token should be found before the ETL is stopped.
        record.state = "acquiring"
        try:
            for workflow in writers:
                if workflow.state == "active":
                    if workflow not in record.disabled:
                        record.disabled.append(workflow)
                    write_record(work.lock_record, record)
                    github.set_enabled(workflow, False)
                    say(f"Disabled {workflow.name}.")
            github.wait_until_idle(writers, say)
            record.compaction = record.compaction or compaction.setting()
            write_record(work.lock_record, record)
            compaction.turn_off(say)
        except FillError as error:
            raise type(error)(
                error.advice, Advice("The lock is not held; {} puts back what was changed.", Command("lock release"))
            ) from None
        record.state = "held"
        write_record(work.lock_record, record)
        return record


def release(work: WorkDir, say: Say) -> None:
    """One failure does not stop the rest: the ETL should not stay off because Cloudflare is down."""
    with work.exclusive(work.lock_record.parent):
        record = show(work)
        if record is None or record.state == "released":
            say("This work directory holds no lock.")
            return
        record.state, failures = "releasing", []
        write_record(work.lock_record, record)
        changes: list[Setting | Workflow | None] = [record.compaction, *record.disabled]
        for changed in filter(None, changes):
            try:
                if isinstance(changed, Setting):
                    Compaction(record.table).restore(changed)
                    record.compaction = None
                    say(f"Compaction is {changed.state} again.")
                else:
                    GitHub(record.repository).set_enabled(changed, True)
                    record.disabled.remove(changed)
                    say(f"Enabled {changed.name}.")
                write_record(work.lock_record, record)
            except FillError as error:
                failures.append(str(error))
        if failures:
            again = Advice("{} changes are not put back; run {} again.", len(failures), Command("lock release"))
            raise Refused(failures[0], again)
        record.state = "released"
        write_record(work.lock_record, record)
