"""A profile, an exclusions file and `.env` mean the same however an editor saved them."""

import json
from pathlib import Path

import pytest

from fill_assets.comments.attributes.exclusions import load_exclusions
from fill_assets.comments.record.profile import load_profile
from fill_assets.environment import load_env_file, variable


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_typed_file_is_read_as_it_was_typed(encoding, newline):
    def saved(name, text):
        Path(name).write_text(text, encoding, newline=newline)
        return Path(name)

    saved(".env", "# The café's machine\nFILL_WORKDIR=/data/José\n")
    load_env_file()
    assert variable("FILL_WORKDIR") == "/data/José"

    profile = saved("next.toml", '[columns]\n# Numéro de suivi\ntracking_nbr =\xa0"trackingNbr"\n')
    assert load_profile(str(profile)).attributes == {"tracking_nbr": "trackingNbr"}

    listed = [{"comment_id": "A-1", "canonical_sha256": "0" * 64, "reason": "Zoë's test"}]
    assert load_exclusions(saved("out.json", json.dumps(listed, indent=2, ensure_ascii=False))) == {"A-1": "0" * 64}
