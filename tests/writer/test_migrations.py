import io
import shutil
import subprocess
import sys
import uuid

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy.ext.asyncio import create_async_engine

import outbox
from outbox import migrations
from outbox.errors import ConfigError
from outbox.migrations import migrate, require_current, runner
from tests.rig import wait_until
from tests.rig.docs import code_block
from tests.rig.relays import OUTBOX, environment
from tests.writer.apps import engine_for, waiting_for_locks

OBJECTS = """
SELECT relname || ' ' || relkind::text FROM pg_class WHERE relnamespace = %(schema)s::regnamespace
UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = %(schema)s::regnamespace ORDER BY 1"""

ENV = """
import asyncio
from alembic import context
from sqlalchemy.ext.asyncio import AsyncEngine

def run(connection=None, **options):
    context.configure(connection, **options)
    with context.begin_transaction():
        context.run_migrations()

async def run_async():
    async with engine.connect() as connection:
        await connection.run_sync(run)

engine = context.config.attributes.get("engine")
if engine is None:
    run(dialect_name="postgresql")
elif isinstance(engine, AsyncEngine):
    asyncio.run(run_async())
else:
    with engine.connect() as connection:
        run(connection)
"""


@pytest.fixture
def blank(blank_db):
    with psycopg.connect(blank_db, autocommit=True) as connection:
        yield connection


def objects(connection, schema="outbox"):
    return connection.execute(OBJECTS, {"schema": f'"{schema}"'}).fetchall()


def test_head_is_the_last_revision():
    assert ScriptDirectory(str(runner.HOME)).get_current_head() == migrations.HEAD


def test_the_command_checks_creates_and_repeats(cli, blank_db, blank, sql):
    env = {"OUTBOX_DATABASE_URL": blank_db, "OUTBOX_SCHEMA": "My-events"}
    missing = cli("migrate", "--check", env=env)
    assert missing.returncode == 1
    assert "outbox migrate --schema My-events" in missing.stderr
    assert "Created" in cli("migrate", env=env, check=True).stdout
    assert migrate(blank_db, schema="My-events") == migrations.HEAD
    assert "up to date" in cli("migrate", "--check", env=env, check=True).stdout
    assert objects(blank, "My-events") == objects(sql)
    with blank.transaction():
        outbox.Outbox("My-events").emit(blank, "a", {})
        blank.execute("""SELECT "My-events".emit('a', '1')""")
    assert blank.execute('SELECT count(*) FROM "My-events".event').fetchone() == (2,)


def test_the_printed_script_needs_no_database_and_makes_the_same_schema(cli, blank, sql):
    blank.execute(cli("migrate", "--sql", check=True).stdout)
    require_current(blank, "outbox")
    assert objects(blank) == objects(sql)


def test_an_older_schema_is_refused_and_a_newer_one_left_alone(blank_db, blank):
    migrate(blank_db)
    blank.execute("UPDATE outbox.outbox_version SET version_num = '0000'")
    with pytest.raises(outbox.NotMigratedError, match="`outbox migrate`"):
        require_current(blank, "outbox")
    blank.execute("UPDATE outbox.outbox_version SET version_num = '0999'")
    require_current(blank, "outbox")
    assert migrate(blank_db) == migrations.current_revision(blank, "outbox") == "0999"


def test_five_migrators_with_one_killed_midway_leave_one_schema(blank_db, blank, sql, background):
    # The first migrator stops at this trigger, part of the way through the tables.
    blank.execute("""
        CREATE FUNCTION stall() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            IF to_regclass('outbox.receipt') IS NOT NULL THEN
                PERFORM pg_advisory_xact_lock_shared(1);
            END IF;
        END $$;
        CREATE EVENT TRIGGER stall ON ddl_command_end EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(1)""")
    arguments = ["migrate", "--database-url", blank_db, "--lock-timeout", "2m"]
    with subprocess.Popen([*OUTBOX, *arguments], env=environment()) as doomed:
        try:
            wait_until(lambda: waiting_for_locks(blank) == 1, 60)
            others = [background(migrate, blank_db) for _ in range(4)]
            wait_until(lambda: waiting_for_locks(blank) == 5)
        finally:
            doomed.kill()
    blank.execute("SELECT pg_advisory_unlock(1)")
    assert sorted(other.result(60) or "" for other in others) == ["", *[migrations.HEAD] * 3]
    assert objects(blank) == objects(sql)


def test_an_upgrade_beside_an_open_writer_gives_up_and_lets_writers_go(
    blank_db, blank, connect, background, tmp_path, monkeypatch
):
    migrate(blank_db)
    open_writer, queued_writer = connect("psycopg", blank_db), connect("psycopg", blank_db)
    open_writer.emit("a", {})
    assert migrate(blank_db) == migrations.HEAD

    shutil.copytree(runner.HOME / "versions", tmp_path / "versions")
    (tmp_path / "versions" / "future.py").write_text(
        f"revision, down_revision = '9000', '{migrations.HEAD}'\n"
        "def upgrade(execute, schema):\n"
        "    execute(f'CREATE TABLE {schema}.future (); ALTER TABLE {schema}.event ADD x int')\n"
    )
    monkeypatch.setattr(runner, "HOME", tmp_path)
    before = objects(blank)
    upgrade = background(migrate, blank_db, lock_timeout=1)
    wait_until(lambda: waiting_for_locks(blank) or upgrade.done())
    queued_writer.execute("SET LOCAL lock_timeout = '20s'")
    queued_writer.emit("a", {})
    queued_writer.commit()
    with pytest.raises(outbox.OutboxError, match="gave up waiting for a lock"):
        upgrade.result(30)
    assert objects(blank) == before

    open_writer.commit()
    migrate(blank_db)
    assert migrations.current_revision(blank, "outbox") == "9000"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg", "offline"])
def test_an_applications_own_revision(blank_db, blank, sql, tmp_path, driver):
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions" / "add_outbox.py").write_text(
        code_block("docs/migrations.md", "down_revision")
        + """    op.execute("CREATE TABLE later AS SELECT current_setting('lock_timeout')")\n"""
    )
    config = Config(output_buffer=io.StringIO())
    config.set_main_option("script_location", str(tmp_path))
    if driver == "offline":
        command.upgrade(config, "head", sql=True)
        blank.execute(config.output_buffer.getvalue())
    else:
        options = {"create": create_async_engine} if driver == "asyncpg" else {}
        config.attributes["engine"] = engine_for(blank_db, driver, **options)
        command.upgrade(config, "head")
    require_current(blank, "outbox")
    assert objects(blank) == objects(sql)
    assert blank.execute("TABLE alembic_version").fetchall() == [("add_outbox",)]
    assert blank.execute("TABLE later").fetchall() == [("0",)]


def test_migrating_through_pgbouncer_as_the_owner_of_only_a_schema(
    blank_db, blank, postgres, pgbouncer
):
    owner = f"owner_{uuid.uuid4().hex}"
    blank.execute(f"CREATE ROLE {owner} LOGIN; CREATE SCHEMA outbox AUTHORIZATION {owner}")
    migrate(postgres.url(blank.info.dbname, owner))
    migrate(pgbouncer(blank_db).url, schema="pooled")
    assert objects(blank) == objects(blank, "pooled")


def test_a_bad_grant_changes_nothing(cli, blank_db, blank):
    result = cli("migrate", "--database-url", blank_db, "--grant-writer", 'no"body%s; --')
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'no"body%s; --" does not exist' in result.stderr
    for options in (
        {"writers": ["x" * 64]},
        {"relays": [""]},
        {"lock_timeout": 0},
        {"schema": "'"},
    ):
        with pytest.raises(ConfigError):
            migrate(blank_db, **options)
    assert migrations.current_revision(blank, "outbox") is None


def test_imports_stay_light(db):
    program = """
import sys, outbox
def loaded(): print(*sorted(set(sys.modules) & set(sys.argv[2:])), sep=",")
loaded()
import psycopg
connection = psycopg.connect(sys.argv[1])
outbox.migrations.require_current(connection, "outbox")
loaded()
outbox.emit(connection, "a", {}, type="a")
loaded()
"""
    heavy = "alembic sqlalchemy psycopg opentelemetry opentelemetry.sdk pydantic jsonschema aiohttp"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, db, *heavy.split(), "confluent_kafka"], env=environment()
    )
    assert printed.decode().splitlines() == ["", "psycopg", "opentelemetry,psycopg"]
