"""The tools that a config's entry switches off. No grant switches them on again."""

from functools import cache
from typing import Any

from msgspec import Struct

from daemon_runtime.base.spelling import loose
from daemon_runtime.policy.builtins import claude_spelling

SWITCHED_OFF = "the server's entry in the MCP config switches this tool off; do not try it another way"

_loose = cache(loose)


class ToolFilter(Struct, frozen=True):
    disabled: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return bool(self.disabled) or self.only is not None

    def offers(self, name: Any) -> bool:
        if type(name) is not str or (self.only is not None and name not in self.only):
            return False
        # A lenient server may take another spelling for the same tool.
        return {loose(name), loose(claude_spelling(name))}.isdisjoint(map(_loose, self.disabled))
