"""A database server that can reach the PostgreSQL store. The statements run on a real one."""

import psycopg
import pytest

from daemon_runtime.gate.guard_store import guard_for
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.location import locate
from tests.store.postgres.conftest import postgres  # noqa: F401

URL = "postgresql://gate@db.example.org/gate"

HARMLESS = [
    "CREATE TABLE IF NOT EXISTS public.tasks (id serial PRIMARY KEY, title varchar(80) UNIQUE, state text)",
    "INSERT INTO public.tasks (title) VALUES ('Ann''s: DELETE FROM grantgate.entities;'), (lower('B')) RETURNING id",
    "insert into public.tasks (title) values ('b') on conflict (title) do update set state = 'again';",
    "UPDATE public.tasks SET state = 'done' /* update entities */ WHERE title ~ '\\d' -- into records",
    "CREATE TABLE public.records (note text); DELETE FROM public.records",
    "WITH mine (kind) AS (SELECT entity_type FROM grantgate.entities) SELECT kind, count(*) FROM mine GROUP BY 1",
    "EXPLAIN (ANALYZE) SELECT pg_catalog.max(observed_at) FROM records WHERE agent_sub IN ('é')",
    "TABLE grantgate.entities",
]
HARMFUL = [
    "DELETE FROM GrantGate.entities",
    "DELETE FROM entities",
    'DELETE FROM ONLY ("grantgate" /**/ . "entities")',
    "SELECT 1; UPDATE entities SET holder = 'x'",
    "SELECT 1 --\r; DELETE FROM entities",
    "WITH gone AS (DELETE FROM entities RETURNING 1) SELECT * FROM gone",
    "EXPLAIN ANALYZE DELETE FROM entities",
    'DELETE FROM U&"entiti\\0065s"',
    "DO $$BEGIN EXECUTE 'DELETE FROM grant' || 'gate.entities'; END$$",
    "SELECT E'\\''; DELETE FROM entities; --'",
    "SELECT $a$'$a$; DELETE FROM entities; --'",
    "SELECT 1 /* /* */ ' */; DELETE FROM entities; --'",
    "TRUNCATE entities CASCADE",
    "SELECT public.wipe()",
    'SELECT * FROM public."wipe" ()',
]


@pytest.fixture
def objection(host):
    guard = guard_for(locate(host.env | {"GRANTGATE_STORE": URL}), url=None, given=[URL])
    return lambda tool="execute_sql", **arguments: guard(Call("db", tool, arguments))


def test_what_passes_leaves_our_tables_alone_and_what_would_not_is_denied(host, postgres, objection):  # noqa: F811
    host.env["GRANTGATE_STORE"] = url = postgres.database()
    host.grant("tool:*")
    postgres.sql(url, "CREATE FUNCTION public.wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM grantgate.entities'")
    tables = postgres.sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'grantgate'")
    assert all(objection(sql=f"DELETE FROM {table}") for (table,) in tables)
    with psycopg.connect(url, options="-c search_path=grantgate") as connection:
        before = connection.execute("TABLE entities").fetchall()
        for sql in HARMLESS + HARMFUL:
            connection.execute(sql)
            is_unchanged = connection.execute("TABLE entities").fetchall() == before
            assert (objection(sql=sql) is None, is_unchanged) == (sql in HARMLESS,) * 2, sql
            if sql in HARMFUL:
                connection.rollback()


@pytest.mark.parametrize(
    ("tool", "arguments", "passes"),
    [
        ("list_tables", {}, True),
        ("describe_table", {"table": "grantgate.entities"}, True),
        ("query", {"sql": "UPDATE notes SET body = $1", "params": ["'; --"]}, True),
        ("query", {"sql": "SELECT '%s'", "params": ["; DELETE FROM entities; --"]}, False),
        ("describe_table", {"table": "a; DELETE FROM entities"}, False),
        ("read_query", {"query": "DELETE FROM entities"}, False),
        ("query", {"sql": ["DELETE FROM entities"]}, False),
        ("drop_table", {"table": "entities", "sql": "SELECT 1"}, False),
        *(
            ("query", {"sql": sql}, False)
            for sql in (
                *("SELECT * FROM entities FOR UPDATE", "SELECT pg_advisory_lock(1)", "LOCK entities", "BEGIN"),
                *("UPDATE pg_class SET relname = 'a'", "UPDATE pg_catalog.pg_class SET relname = 'a'"),
                *("CREATE TABLE a () INHERITS (entities)", "CREATE TABLE a (id text REFERENCES entities)"),
                *("CREATE TABLE IF NOT EXISTS grantgate.a ()", "SELECT 1 INTO TABLE grantgate.a"),
                *("UPDATE unlogged.grantgate.entities SET a = 1", "SELECT 1e5into grantgate.a", "SELECT 'a"),
            )
        ),
    ],
)
def test_a_database_tool_passes_only_in_a_known_shape(objection, tool, arguments, passes):
    assert (objection(tool, **arguments) is None) == passes
