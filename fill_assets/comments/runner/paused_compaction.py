"""Compaction off for the length of a run. What it was is kept in the bucket, since a runner can vanish."""

from collections.abc import Callable

from fill_assets.storage.files import decode_record, encode_record
from resources.bucket import Bucket
from resources.compaction import Compaction, Setting


def _key(table: str) -> str:
    """Outside any staging prefix, so that the next run restores it whichever prefix it has."""
    return f"staging/comment-fields-fill-compaction/{table}.json"


def pause(bucket: Bucket, table: str, say: Callable[[str], None]) -> None:
    """A setting that is already saved is a crashed run's, and is the one to go back to."""
    compaction = Compaction(table)
    if bucket.get(_key(table)) is None:
        bucket.put(_key(table), encode_record(compaction.setting()))
    compaction.turn_off(say)
    say(f"Compaction of {table} is off.")


def resume(bucket: Bucket, table: str, say: Callable[[str], None]) -> None:
    if (stored := bucket.get(_key(table))) is None:
        say(f"Compaction of {table} was not changed.")
        return
    saved = decode_record(stored.content, Setting, _key(table))
    Compaction(table).restore(saved)
    bucket.delete(_key(table))
    say(f"Compaction of {table} is {saved.state} again.")
