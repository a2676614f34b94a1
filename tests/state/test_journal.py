import json

import pytest

from fill_assets.errors import Refused
from fill_assets.state.journal import Journal
from fill_assets.state.states import IllegalLine, Ledger, Line
from fill_assets.state.workdir import WorkDir


def line(word, files=("f",)):
    """`state`, `state!` for a committed one, or `undo:state`."""
    state = word.removeprefix("undo:").rstrip("!")
    return Line(0, state, list(files), 1, "uuid", "now", committed=word.endswith("!"), undo=word.startswith("undo:"))


@pytest.mark.parametrize(
    ("history", "state", "has_work", "blocks"),
    [
        ("built pending verified!", "verified", False, False),
        ("built pending abandoned built stale", "stale", False, False),
        ("failed", "failed", True, False),
        ("failed cleared built", "built", True, False),
        ("built pending failed!", "failed", False, True),
        ("built pending failed! cleared!", "cleared", False, False),
        ("built pending failed! undo:pending undo:abandoned", "failed", False, True),
        ("built pending failed! undo:pending undo:undone!", "undone", False, False),
        ("built verified! undo:pending undo:failed!", "failed", False, True),
    ],
)
def test_what_a_history_adds_up_to(history, state, has_work, blocks):
    [batch] = Ledger(map(line, history.split())).batches.values()
    assert (batch.state, batch.has_work, batch.blocks_everything) == (state, has_work, blocks)


@pytest.mark.parametrize(
    "history",
    [
        "pending",
        "built pending pending",
        "built pending verified! pending",
        "built pending failed! cleared! built",
        "built stale built",
        "built undo:pending",
        "built verified! undo:pending undo:undone! undo:pending",
    ],
)
def test_an_impossible_history_is_refused(history):
    with pytest.raises(IllegalLine):
        Ledger(map(line, history.split()))


def test_one_number_is_never_given_to_two_sets_of_files():
    with pytest.raises(IllegalLine, match="two sets"):
        Ledger([line("failed"), line("cleared"), line("built", ["g"])])


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "fill").mkdir()
    journal = Journal(WorkDir(tmp_path), "p")
    for word in ("built", "pending"):
        journal.append(line(word))
    return journal


def test_a_last_line_torn_at_any_byte_is_survived(journal):
    whole = journal.path.read_bytes()
    for end in range(whole.index(b"\n") + 1, len(whole)):
        journal.path.write_bytes(whole[:end])
        journal.append(line("abandoned"))
        states = [json.loads(text)["state"] for text in journal.path.read_text().splitlines()]
        assert states == (["built", "pending", "abandoned"] if end == len(whole) - 1 else ["built", "abandoned"])


def test_damage_before_the_last_line_and_a_newer_format_are_refused(journal):
    whole = journal.path.read_bytes()
    newer = whole.replace(b'"format_version":%d' % Line.FORMAT.version, b'"format_version":9')
    for content, reason in ((b"{oops\n" + whole, "Line 1 .* damaged"), (newer, "version 9")):
        journal.path.write_bytes(content)
        with pytest.raises(Refused, match=reason):
            journal.batches()
