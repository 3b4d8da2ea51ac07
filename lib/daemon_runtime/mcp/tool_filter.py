"""The tools that a config's entry switches off. No grant switches them on again."""

from typing import Any

from msgspec import Struct

from daemon_runtime.policy.calls import Call, spellings_of

SWITCHED_OFF = "the server's entry in the MCP config switches this tool off; do not try it another way"


class ToolFilter(Struct, frozen=True):
    disabled: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return bool(self.disabled) or self.only is not None

    def offers(self, name: Any) -> bool:
        if type(name) is not str or (self.only is not None and name not in self.only):
            return False
        return spellings_of(Call("", name, {})).isdisjoint(it.casefold() for it in self.disabled)
