"""Makes our tables in a database, and the role that an agent's host logs in as."""

import secrets
from pathlib import Path
from urllib.parse import quote

from psycopg import sql

from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.policy.limits import LONGEST_WINDOW
from daemon_runtime.store.postgres.connection import FORMAT_VERSION, Connection, NotPermitted
from daemon_runtime.store.postgres.link import SCHEMA
from daemon_runtime.store.shared_tables import APPROVALS, PROMPTS, RUN_NOTES, SPENDING
from daemon_runtime.store.sql_store import POLICY_LOCK

# How far a host's clock may be from the database's when it spends a budget.
_CLOCK_SLACK_SECONDS = 60
_LONGEST_ROLE_NAME = 63

# Row policies and triggers in rules.sql narrow these further. docs/postgres.md lists them.
AGENT_HOST_PRIVILEGES = (
    f"USAGE ON SCHEMA {SCHEMA}",
    "SELECT ON state, schemas, entities, records, answers",
    "EXECUTE ON FUNCTION deliver",
    "SELECT, INSERT, DELETE ON spending",
    "SELECT, INSERT, UPDATE (alive_until), DELETE ON prompts",
    "SELECT (consent_id), INSERT, DELETE ON prompt_arguments",
)
_LATER_PRIVILEGES = (
    "SELECT ON prompt_votes, prompt_allowances",
    "SELECT, INSERT ON prompt_terms, prompt_runs",
    "SELECT, INSERT (consent_id, ending, call_id), UPDATE (decision, outcome) ON prompt_endings",
    "SELECT, INSERT, DELETE ON run_notes",
)
# The roles that were admitted before, perhaps by an earlier release.
_AGENT_HOSTS = """
SELECT DISTINCT rolname FROM pg_class, aclexplode(relacl) JOIN pg_roles ON pg_roles.oid = grantee
WHERE pg_class.oid = 'prompts'::regclass AND privilege_type = 'INSERT' AND grantee <> relowner
"""
# A role may have more than we gave it: through PUBLIC, its own attributes, or any role that it can become.
_EXCESS = """
SELECT rolname FROM pg_roles WHERE pg_has_role(?, oid, 'MEMBER') AND (
  rolsuper OR rolcreaterole OR rolbypassrls OR rolreplication
  OR rolname IN ('pg_execute_server_program', 'pg_read_server_files', 'pg_write_server_files')
  OR has_schema_privilege(oid, current_schema(), 'CREATE')
  OR has_column_privilege(oid, 'prompt_arguments', 'arguments', 'SELECT, UPDATE')
  OR has_any_column_privilege(oid, 'spending', 'UPDATE') OR has_table_privilege(oid, 'spending', 'TRUNCATE')
  OR EXISTS (
    SELECT FROM unnest('{state, schemas, entities, observations, records, answers, used_consent_ids, prompt_votes,
      prompt_allowances}'::text[]) name
    WHERE has_any_column_privilege(oid, name, 'INSERT, UPDATE') OR has_table_privilege(oid, name, 'DELETE, TRUNCATE'))
  OR has_any_column_privilege(oid, 'run_notes', 'UPDATE') OR has_table_privilege(oid, 'run_notes', 'TRUNCATE')
  OR has_any_column_privilege(oid, 'prompt_terms', 'UPDATE')
  OR has_table_privilege(oid, 'prompt_terms', 'DELETE, TRUNCATE')
  OR has_table_privilege(oid, 'prompt_endings', 'UPDATE, DELETE, TRUNCATE'))
"""


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def set_up(connection: Connection) -> None:
    """All or nothing, and safe to repeat."""
    rules = _script("rules.sql")
    for name, value in {":longest_window": LONGEST_WINDOW, ":clock_slack": _CLOCK_SLACK_SECONDS}.items():
        rules = rules.replace(name, str(value))
    with connection.transaction(POLICY_LOCK) as execute:
        [(encoding, version, has_schema, has_tables)] = execute(
            "SELECT getdatabaseencoding(), current_setting('server_version_num')::int,"
            " to_regnamespace(?) IS NOT NULL, to_regclass('state') IS NOT NULL",
            (SCHEMA,),
        )
        if encoding != "UTF8":
            raise StoreError(f"{connection.url} is encoded in {encoding}; create a database with ENCODING 'UTF8'")
        if version < 140000:
            raise StoreError(f"{connection.url} runs a PostgreSQL that is older than 14; upgrade it")
        if not has_schema:
            execute(f"CREATE SCHEMA {SCHEMA}", ())
        if not has_tables:
            for script in (SPENDING, PROMPTS, _script("tables.sql")):
                execute(script, ())
            execute("INSERT INTO state VALUES (?)", (FORMAT_VERSION,))
        for script in (APPROVALS, RUN_NOTES, rules):
            execute(script, ())
        for (role,) in execute(_AGENT_HOSTS, ()):
            for privilege in _LATER_PRIVILEGES:
                execute(f"GRANT {privilege} TO {sql.Identifier(role).as_string()}", ())


def admit_agent_host(connection: Connection, role: str) -> str | None:
    """Gives the role an agent host's privileges, and no others. Returns its URL if it had to be made."""
    if not 0 < len(role.encode(errors="replace")) <= _LONGEST_ROLE_NAME or not role.isprintable():
        raise InputError(f"{role!r} cannot name a role; choose a name of at most {_LONGEST_ROLE_NAME} bytes")
    name, url = sql.Identifier(role).as_string(), None
    with connection.transaction(POLICY_LOCK) as execute:
        if not execute("SELECT 1 FROM pg_roles WHERE rolname = ?", (role,)):
            password = secrets.token_urlsafe(24)
            verifier = sql.Literal(connection.password_verifier(role, password)).as_string()
            try:
                execute(f"CREATE ROLE {name} LOGIN PASSWORD {verifier}", ())
            except NotPermitted:
                raise StoreError(
                    f"there is no role {name}, and this login may not make one;"
                    f" have an administrator run `CREATE ROLE {name} LOGIN PASSWORD '...'`, then run this again"
                ) from None
            url = connection.url.replace("://", f"://{quote(role, safe='')}:{password}@", 1)
        execute(f"REVOKE ALL ON ALL TABLES IN SCHEMA {SCHEMA} FROM {name}", ())
        for privilege in (*AGENT_HOST_PRIVILEGES, *_LATER_PRIVILEGES):
            execute(f"GRANT {privilege} TO {name}", ())
        if excess := execute(_EXCESS, (role,)):
            raise InputError(
                f"{name} has the rights of {excess[0][0]}, which go beyond an agent host's; name a new role"
            )
    return url
