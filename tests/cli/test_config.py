import re
from pathlib import Path

import pytest

from outbox.database import connection_options
from outbox.errors import ConfigError
from outbox.relay.config import Config, load_config
from outbox.relay.config_file import load_database
from tests.rig.docs import ROOT, code_blocks

SECRET = "whsec_" + "c2VjcmV0" * 4
DATABASE = 'database_url = "postgresql://shop:hunter2@127.0.0.1/shop"\n'
CRM = f"""
[destinations.crm]
type = "webhook"
topics = ["orders"]
url = "https://crm.example.com/hooks"
secrets = ["{SECRET}"]
"""


def load(text, **options):
    Path("outbox.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(**options)


def refusal(text):
    with pytest.raises(ConfigError) as raised:
        load(text)
    message = str(raised.value)
    assert "hunter2" not in message and SECRET not in message and "\n" not in message
    return message


def test_a_variable_is_never_read_as_toml_or_expanded_again(monkeypatch):
    password = """a"b\\\\c#${HOME}$1]="""
    monkeypatch.setenv("PASSWORD", password)
    config = load('# ${UNSET}\ndatabase_url = "host=db password=${PASSWORD}"')
    assert config.database_url.get_secret_value() == f"host=db password={password}"


def test_defaults_escapes_and_numbers_in_variables(monkeypatch):
    monkeypatch.setenv("WIDTH", "8")
    top = 'source = "/$a/$${b}"\nretention = "${KEEP_FOR:-2d}"\n'
    config = load(DATABASE + top + CRM + 'concurrency = "${WIDTH}"')
    assert (config.source, config.retention) == ("/$a/${b}", 172_800)
    assert config.destinations["crm"].concurrency == 8


def test_every_missing_variable_is_named_with_its_place(monkeypatch):
    monkeypatch.setenv("BLANK", "")
    message = refusal('database_url = "${BLANK}"' + CRM.replace(SECRET, "${NO_SUCH_SECRET}"))
    assert "database_url: set the environment variable BLANK, which is empty" in message
    assert "destinations.crm.secrets[0]: set the environment variable NO_SUCH_SECRET" in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('retension = "1d"', "retension: unknown key. Did you mean retention?"),
        ('Schema = "x"', "Did you mean schema?"),
        (CRM.replace("destinations", "destination"), "Did you mean destinations?"),
        (CRM + "retry = { max_atempts = 3 }", "retry.max_atempts: unknown key. Did you mean max_a"),
        (CRM + "zzz = 1", "concurrency, format,"),
        (CRM + 'retention = "1d"', "Move it above the first [table]"),
        (CRM.replace('"webhook"', '"webhok"'), "destinations.crm: There is no destination type"),
        (CRM.replace('type = "webhook"', ""), "give it a type"),
        (CRM.replace('["orders"]', '"orders"'), "destinations.crm.topics: write a list"),
        (CRM.replace(f'["{SECRET}"]', f'"{SECRET}"'), "secrets: write a list"),
        (CRM.replace("[destinations.crm]", "[[destinations]]"), "destinations: write a table"),
        (CRM.replace(".crm", '."my crm"'), "name a destination with"),
        (CRM + 'renamed_from = "crm"', "still configured"),
        (
            "".join(CRM.replace(".crm", n) + 'renamed_from = "old"' for n in (".a", ".b")),
            "both renamed_from old",
        ),
        (CRM + 'retry = { initial_delay = "1h", max_delay = "1s" }', "longer than max_delay"),
        ("retention = 7", "is not a duration"),
        ('lease = "7ms"', "lease: choose between"),
        ('listen = "9464"', "a host and a port"),
        ('source = "my shop"', "without spaces"),
        ('source = "${not a name}"', "write a variable as"),
        ('schema = "a;b"', "cannot be the outbox schema"),
        ("source = \u201c/shop\u201d", "line 2"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="huge"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_with_its_remedy(text, expected):
    assert expected in refusal(DATABASE + text)


def test_a_misspelt_required_key_is_one_mistake():
    message = refusal(DATABASE + CRM.replace("topics", "topic"))
    assert message == "outbox.toml: destinations.crm.topic: unknown key. Did you mean topics?"


def test_a_secret_in_the_wrong_setting_is_not_repeated(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    assert "${TOKEN} is not a duration" in refusal(DATABASE + 'retention = "${TOKEN}"')


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+asyncpg"])
def test_a_password_that_would_be_read_as_the_port_is_refused_unquoted(scheme):
    url = f"{scheme}://shop:hunter2/x@127.0.0.1/shop"
    assert "%2F" in refusal(f'database_url = "{url}"')
    with pytest.raises(ConfigError, match="%2F") as raised:
        connection_options(url)
    assert "hunter2" not in str(raised.value)
    assert connection_options(url.replace("2/x", "2%2Fx"))["password"] == "hunter2/x"


def test_a_loaded_configuration_prints_no_secret():
    printed = repr(load(DATABASE + CRM))
    assert "hunter2" not in printed and SECRET not in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_is_read(encoding):
    text = f"# Café\n{DATABASE}{CRM}"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_by_name(encoding):
    assert "Save it as UTF-8" in refusal(f"# Café\n{DATABASE}".encode(encoding))


def test_arguments_beat_the_environment_which_beats_the_file(monkeypatch):
    monkeypatch.setenv("OUTBOX_DATABASE_URL", "dbname=environment")
    text = 'database_url = "${UNSET}"\nschema = "events"'
    assert load(text).database_url.get_secret_value() == "dbname=environment"
    assert load_database(database_url="dbname=argument") == ("dbname=argument", "events")


def test_the_database_can_be_found_without_the_destinations_secrets():
    config = load(DATABASE + CRM.replace(SECRET, "${UNSET}"), destinations=False)
    assert config.destinations == {}
    assert load_database() == (config.database_url.get_secret_value(), "outbox")


def test_a_misspelt_schema_does_not_send_an_admin_command_elsewhere():
    Path("outbox.toml").write_text(DATABASE + 'shema = "events"')
    with pytest.raises(ConfigError, match="Did you mean schema"):
        load_database()


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match="outbox init"):
        load_config(database_url="dbname=shop")
    with pytest.raises(ConfigError, match=r"other\.toml cannot be read"):
        load_database("other.toml", database_url="dbname=shop")


def test_init_writes_a_valid_file_and_never_overwrites(cli, monkeypatch):
    cli("init", check=True)
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1/shop")
    monkeypatch.setenv("CRM_SECRET", SECRET)
    monkeypatch.setenv("STRIPE_KEY", "sk_test_1")
    assert list(load_config().destinations) == ["stream"]
    uncommented = re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("outbox.toml").read_text())
    assert list(load(uncommented).destinations) == ["stream", "crm", "payments"]

    again = cli("init")
    assert again.returncode == 1 and "left alone" in again.stderr
    assert Path("outbox.toml").read_text() == uncommented


def test_the_manual_has_every_setting_and_its_examples_load(monkeypatch):
    page = (ROOT / "docs/configuration.md").read_text()
    for name, field in Config.model_fields.items():
        assert f"`{field.alias or name}`" in page
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1/shop")
    monkeypatch.setenv("CRM_SECRET", SECRET)
    monkeypatch.setenv("STRIPE_KEY", "sk_test_1")
    (example,) = code_blocks("docs/configuration.md", "toml")
    assert list(load(example).destinations) == ["stream", "crm", "payments"]
