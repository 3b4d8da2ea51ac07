"""Which calls may go to a server that can reach the store: reads, and writes of a shape that is known to be harmless.

neotoma_calls.py and sql_calls.py hold the shapes. Whatever they do not know is denied.
"""

import re
from fnmatch import fnmatchcase
from functools import cached_property

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.gate import neotoma_calls, sql_calls
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.location import StoreLocation

TRUSTED_TOOLS = "GRANTGATE_STORE_TRUSTED_TOOLS"

# Few servers mark their reads, so a name counts too. Like the mark, it is the server's word and not the agent's.
_READING_VERBS = frozenset(["describe", "find", "get", "list", "read", "retrieve", "search", "show"])
# The name of a tool that only runs the SQL that it is given has no other words. Any other tool may ignore an `sql`.
_SQL_TOOL_WORDS = frozenset(["sql", "query", "statement", "execute", "run", "write", "explain", "pg", "postgres", "db"])


class StoreGuard:
    def __init__(self, location: StoreLocation, *, only_neotoma_tools: bool) -> None:
        self._location, self._only_neotoma_tools = location, only_neotoma_tools
        self._trusted = location.environ.get(TRUSTED_TOOLS, "").replace(",", " ").split()

    @cached_property
    def _neotoma(self) -> neotoma_calls.NeotomaCalls:
        return neotoma_calls.NeotomaCalls(self._location)

    def objection(self, call: Call) -> str | None:
        if call.kind != "tool" or any(fnmatchcase(call.label, pattern) for pattern in self._trusted):
            return None
        try:
            why = self._doubt(call)
        except (GrantgateError, OSError) as error:
            return f"{call.label} may change grantgate's own data, and that cannot be checked: {error}"
        return why and f"{call.label} could change grantgate's own data: {why}"

    def _doubt(self, call: Call) -> str | None:
        is_neotoma = self._location.is_neotoma
        if is_neotoma and call.name in neotoma_calls.TOOLS:
            return self._neotoma.doubt(call.name, call.arguments)
        if self._only_neotoma_tools or (call.tool and call.tool.read_only):
            return None
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", call.name)] or [""]
        is_read = words[0] in _READING_VERBS and not {"and", "or"} & set(words)
        if is_neotoma and is_read:
            return None
        if not is_neotoma and (is_read or _SQL_TOOL_WORDS.issuperset(words)):
            return sql_calls.doubt(call.arguments)
        return (
            "its server can reach the store, and what this tool writes is not known;"
            f" an operator who knows it to be harmless can add {call.label} to {TRUSTED_TOOLS}"
        )
