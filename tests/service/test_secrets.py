"""No secret that a function or a request quotes is shown, or stored in the work directory or the table."""

import os
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, backfill
from fill_assets.request import require_no_secret
from fill_assets.secrecy import redact

SECRET = "Zq7-s3cr3t/Value+9"
TRACE = "s3cr3t"

LEAKY = """
import os
from pathlib import Path
from urllib.parse import urlencode

import fill_assets

@fill_assets.function(on_error=os.environ["ON_ERROR"])
def channel(order_id):
    from_a_file = Path("key.txt").read_text()
    if order_id == 2:
        raise OSError("403 for https://maps.example/v1?" + urlencode({"key": os.environ["MAPS_API_KEY"]}))
    if order_id == 3:
        raise OSError(f"https://maps.example/v1?q=Ulm&appid={from_a_file} with { {'X-Api-Key': from_a_file} }")
    return "web"
"""


def holders(world):
    """The files of the work directory, the catalog and the table that hold the secret."""

    def content(path):
        return str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()

    folders = (world.work.root, world.root / "warehouse")
    return [path for top in folders for path in top.rglob("*") if path.is_file() and TRACE.encode() in content(path)]


@pytest.mark.parametrize(("on_error", "exit_code"), [("skip", 0), ("fail", 1)])
def test_a_functions_error_keeps_its_secrets(world, cli, monkeypatch, on_error, exit_code):
    monkeypatch.setattr(sys, "path", list(sys.path))
    os.environ |= {"MAPS_API_KEY": SECRET, "ON_ERROR": on_error}
    Path(f"leaky_{on_error}.py").write_text(LEAKY)
    Path("key.txt").write_text(f"another-{TRACE}")
    work = ("--workdir", world.orders([(1,), (2,), (3,)]).work.root)
    code, output = cli("run", *work, "--key", "order_id", "--call", f"channel = leaky_{on_error}:channel")
    assert (code, "v1?key=<MAPS_API_KEY>" in output, TRACE in output) == (exit_code, True, False), output
    if on_error == "skip":
        assert cli("report", *work)[0] == 0
        assert "q=Ulm&amp;appid=&lt;secret&gt;" in world.work.report.read_text()
    assert holders(world) == []


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--set", f"channel = md5('{SECRET}' || country)"),
        ("prepare", "--set", "channel = 'a'", "--filter", f"country != '{SECRET}'"),
        ("run", "--set", "channel = 'a'", "--name", SECRET),
    ],
)
def test_a_command_that_holds_a_secret_is_refused_and_not_stored(world, cli, command):
    os.environ["HASH_KEY"] = SECRET
    code, output = cli(*command, "--workdir", world.orders([(1, "DE")]).work.root)
    assert (code, "<HASH_KEY>" in output, TRACE in output) == (2, True, False), output
    assert (world.column("channel"), holders(world)) == ([None], [])


def test_a_call_from_python_that_holds_a_secret_is_refused(world):
    os.environ["HASH_KEY"] = SECRET
    with pytest.raises(FillError, match=r"<HASH_KEY>.*holds a secret"):
        backfill(world.orders([(1, "DE")]).table, set={"channel": f"'{SECRET}'"}, workdir=world.work.root)
    assert holders(world) == []


def test_which_variables_are_secret(monkeypatch):
    secret = "MAPS_API_KEY APIKEY STRIPE_KEY DB_PASS MYSQL_PWD DB_PASSWD GH_PAT BASIC_AUTH HASH_SALT SLACK_WEBHOOK_URL"
    harmless = "PWD OLDPWD SORT_KEY KEY_FILE SSH_AUTH_SOCK GIT_AUTHOR_EMAIL TOKENIZER SECRET_NAME KEYBOARD MONKEY"
    for name in (*secret.split(), *harmless.split()):
        with monkeypatch.context() as patch:
            patch.setenv(name, SECRET)
            assert redact(SECRET) == (f"<{name}>" if name in secret.split() else SECRET), name


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("DATABASE_URL", "postgres://me:p%40ss-word@db/shop", "p@ss-word"),
        ("TILES_URL", "https://tiles.example/?access_token=abcdefgh123", "abcdefgh123"),
        ("PASSPHRASE", "a few short words", "a+few+short+words"),
        ("PASSWORD", "it's-a-secret", "it''s-a-secret"),
    ],
)
def test_a_secret_is_found_inside_a_url_and_in_another_spelling(name, value, text):
    os.environ[name] = value
    assert redact(text) == f"<{name}>"


def test_a_url_with_a_key_is_refused_but_not_an_expression_about_urls():
    require_no_secret(
        [
            "url = 'https://shop.example/?campaign=spring-sale&key=' || api_key",
            "url = regexp_replace(url, '[?&]token=[^&]*|[?&]sig=[^&]*|://[^:]+:[^@]+@|Bearer [A-Za-z0-9]+', '')",
        ]
    )
    with pytest.raises(FillError, match="api_key=<secret>&q="):
        require_no_secret(["url = 'https://maps.example/?api_key=abcdefgh123&q=' || city"])
