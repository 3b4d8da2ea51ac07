"""The SQL that cannot change our tables in PostgreSQL: queries, and plain writes to other tables.

This is no parser, and needs none: it splits text as PostgreSQL does, and refuses what it does not know. A statement
can write only to the table that follows one of a few words, or through a function.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from daemon_runtime import store
from daemon_runtime.base.redaction import shorten

_SCHEMA = "grantgate"
_SQL_ARGUMENTS = frozenset(["sql", "query", "statement"])
_BOUND_ARGUMENTS = frozenset(["params", "parameters"])
_PLAIN_NAME = re.compile(r"[\w.]*")

# Left out, since settings or nesting decide where they end: `\'` in a string, `$$` and `U&` quotes, and `/* /* */ */`.
_TOKEN = re.compile(
    r"""
      (?: [ \t\r\n]+ | --[^\r\n]* | /\*(?:(?!/\*|\*/).)*+\*/ )
    | (?!u&|/\*) (
        '(?:[^'\\]|\\(?!'))*+' | "[^"]++" | [a-z_\x80-\U0010ffff][a-z0-9_$\x80-\U0010ffff]*
      | [0-9]+(?:\.[0-9]*)?(?:e[+-]?[0-9]+)? | \$[0-9]+ | [-+*/<>=~!@\#%^&|?(),.:;\[\]] )
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE | re.ASCII,
)
# Some drivers paste parameters into the text.
_QUOTED_PLACEHOLDER = re.compile(r"""['"/-].*?(%[s(]|\$[0-9{])""", re.DOTALL)
_STATEMENTS = frozenset(["select", "with", "values", "table", "show", "explain", "insert", "update", "delete", "("])
_BEFORE_A_TABLE = frozenset(["only", "(", "if", "not", "exists", "table", "unlogged"])
# A name after these is that of a table, an alias or a type, though a bracket follows it.
_BEFORE_A_NAME = frozenset(["into", "table", "exists", "references", "as", "with", "recursive"])
# What else a bracket may follow: keywords, types, and functions that only compute.
_HARMLESS_CALLS = """
    all and any array as between by case check conflict cube default distinct else except exists explain filter from
    group grouping having ilike in intersect join key lateral like limit materialized not offset on or over returning
    rollup row select set sets some then union unique using values when where
    bit char character decimal interval numeric time timestamp timestamptz varchar varying
    abs age array_agg array_length array_position array_to_string avg bool_and bool_or btrim cardinality cast ceil
    char_length coalesce col_description concat concat_ws corr count current_database current_schema current_setting
    date date_bin date_part date_trunc decode dense_rank encode every exp extract first_value floor format format_type
    gen_random_uuid generate_series greatest initcap json_agg json_array_elements json_array_length json_build_array
    json_build_object json_each json_object_agg jsonb_agg jsonb_array_elements jsonb_array_elements_text
    jsonb_array_length jsonb_build_array jsonb_build_object jsonb_each jsonb_each_text jsonb_object_agg
    jsonb_object_keys jsonb_path_query jsonb_pretty jsonb_set jsonb_typeof lag last_value lead least left length ln log
    lower lpad ltrim make_date make_interval max md5 min mod mode now ntile nullif obj_description octet_length
    percent_rank percentile_cont percentile_disc pg_database_size pg_get_constraintdef pg_get_expr pg_get_indexdef
    pg_get_viewdef pg_relation_size pg_size_pretty pg_total_relation_size pg_typeof plainto_tsquery position power
    random rank regexp_match regexp_matches regexp_replace regexp_split_to_array repeat replace reverse right round
    row_number row_to_json rpad rtrim sign split_part sqrt starts_with stddev string_agg string_to_array strpos substr
    substring sum timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery to_tsvector translate trim
    trunc ts_rank unnest upper variance version websearch_to_tsquery
"""
_CALLABLE = frozenset(_HARMLESS_CALLS.split())
_ASK = "ask an operator to run it"


@cache
def _our_tables() -> frozenset[str]:
    folder = Path(store.__file__).parent
    scripts = (path.read_text("utf-8") for path in (folder / "shared_tables.py", *folder.glob("postgres/*.sql")))
    return frozenset(re.findall(r"CREATE [A-Z ]*(?:TABLE|VIEW) (?:IF NOT EXISTS )?(\w+)", "".join(scripts)))


def doubt(arguments: Mapping[str, Any]) -> str | None:
    """Why the arguments of a database tool are not known to be harmless."""
    has_parameters = any(arguments.get(name) for name in _BOUND_ARGUMENTS)
    for name, value in arguments.items():
        if name in _SQL_ARGUMENTS and isinstance(value, str):
            if why := next(_doubts(value, has_parameters), None):
                return why
        # A server may paste any other argument into a statement of its own.
        elif name not in _BOUND_ARGUMENTS and not _PLAIN_NAME.fullmatch(str(value)):
            return f"`{shorten(name, 80)}` is neither SQL nor a plain name or number; leave it out"
    return None


def _doubts(sql: str, has_parameters: bool) -> Iterator[str]:
    statements: list[list[str]] = [[]]
    at = 0
    while at < len(sql):
        if not (token := _TOKEN.match(sql, at)):
            yield f"its SQL cannot be read from `{shorten(sql[at:], 20)}` on; use plain quotes, or parameters"
            return
        at = token.end()
        if has_parameters and _QUOTED_PLACEHOLDER.match(token[0]):
            yield "a parameter inside quotes or a comment could end them; take the placeholder out of them"
        if token[1] == ";":
            statements.append([])
        elif token[1]:
            statements[-1].append(token[1].lower())
    for words in filter(None, statements):
        if words[0] not in _STATEMENTS and words[:2] != ["create", "table"]:
            yield f"`{shorten(words[0], 80)}` begins neither a query nor a plain write; {_ASK}"
        yield from _statement_doubts(["", "", *words, "", ""])


def _statement_doubts(words: list[str]) -> Iterator[str]:
    """`words` has two empty ones at each end."""
    for at in range(2, len(words) - 2):
        before, word, after = words[at - 1 : at + 2]
        if word == "for" and after in ("update", "share", "no", "key"):
            yield f"it locks rows, which could hold up a revocation; {_ASK}"
        elif word in ("into", "update", "references") or (before, word) in (("delete", "from"), ("create", "table")):
            if _is_ours(name := _table_at(words, at + 1)):
                yield f"it writes to {'.'.join(name)}; name another table with its schema, or {_ASK}"
        elif after == "(" and word[0] not in "-+*/<>=~!@#%^&|?(),:[" and not _is_harmless_call(words, at):
            yield f"it calls {shorten(word, 80)}(), which is not known to be harmless; {_ASK}"


def _table_at(words: list[str], at: int) -> list[str]:
    while words[at] in _BEFORE_A_TABLE and words[at + 1] != ".":
        at += 1
    end = at
    while words[end + 1] == ".":
        end += 2
    return [word.strip('"') for word in words[at : end + 1 : 2]]


def _is_ours(name: list[str]) -> bool:
    """The catalogs count. A bare name may be ours, since our schema may be on the server's search path."""
    if any(part.startswith("pg_") for part in name):
        return True
    return name[-2] == _SCHEMA if len(name) > 1 else name[0] in _our_tables()


def _is_harmless_call(words: list[str], at: int) -> bool:
    start = at - 2 if words[at - 1] == "." else at
    is_built_in = start == at or words[start] == "pg_catalog"
    return words[start - 1] in _BEFORE_A_NAME or (is_built_in and words[at] in _CALLABLE)
