"""`files`, `hosts` and `env` as a grant states them: what an agent's own tools may touch."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy import files
from daemon_runtime.policy.files import CWD

if TYPE_CHECKING:
    from daemon_runtime.policy.hosts import HostRule

_FILES_KEYS = ("read", "write", "deny")
_MOST_ENTRIES = 1000

_Parsed = TypeVar("_Parsed")


class Reach(Struct, frozen=True):
    """What one grant, role or `--only` file states. None is a key left out, which differs from an empty list."""

    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    hosts: "tuple[HostRule, ...] | None" = None
    env: tuple[str, ...] | None = None

    @property
    def replaces_working_folder(self) -> bool:
        """To list the working folder, a part of it or nothing at all under `read` would otherwise change nothing."""
        return self.read is not None and (not self.read or any(map(_is_in_working_folder, self.read)))


_NOTHING = Reach()


def parse_reach(fields: Mapping[str, Any]) -> Reach:
    """Raises InputError for what is malformed or could be read in two ways."""
    stated, hosts, env = fields.get("files"), fields.get("hosts"), fields.get("env")
    if stated is None and hosts is None and env is None:
        return _NOTHING
    from daemon_runtime.policy.hosts import parse_host_rule  # a proxy's start seldom needs it

    stated = {} if stated is None else stated
    if not isinstance(stated, Mapping):
        raise InputError(
            f'`files` must be an object, as in {{write: ["{CWD}"], read: [/opt/tools], deny: ["**/.env"]}}'
        )
    for key, value in stated.items():
        if key not in _FILES_KEYS:
            hint = suggestion(str(key), _FILES_KEYS)
            raise InputError(f"`files.{shorten(str(key), 40)}` is unknown{hint}; write read, write or deny")
        if value is None:
            raise InputError(f"`files.{key}` has no value; write [] for none, or leave the key out")
    return Reach(
        read=_entries("files.read", stated.get("read"), files.parse_folder, "/opt/tools"),
        write=_entries("files.write", stated.get("write"), files.parse_folder, CWD),
        deny=_entries("files.deny", stated.get("deny"), files.parse_glob, "**/.env") or (),
        hosts=_entries("hosts", hosts, parse_host_rule, "docs.example.org"),
        env=_entries("env", env, _variable, "GH_TOKEN"),
    )


def _entries(key: str, listed: object, parse: Callable[[str], _Parsed], example: str) -> tuple[_Parsed, ...] | None:
    if listed is None:
        return None
    if not isinstance(listed, list | tuple) or not all(isinstance(it, str) and it.strip() for it in listed):
        raise InputError(f'`{key}` must be a list of strings, as in ["{example}"]')
    if len(listed) > _MOST_ENTRIES:
        raise InputError(f"`{key}` has over {_MOST_ENTRIES} entries; use fewer and wider ones")
    entries = []
    for number, entry in enumerate(listed, 1):
        try:
            entries.append(parse(entry.strip()))
        except ValueError as error:
            # NAME=value and user:password@host hold secrets.
            shown = f"entry {number}" if "=" in entry or "@" in entry else _quoted(shorten(entry, 80))
            raise InputError(f"`{key}` cannot hold {shown}; {error}") from None
    return tuple(entries)


def _variable(name: str) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("write each variable's whole name, without a value or a wildcard")
    if name.startswith("GRANTGATE_") or name == environment.NEOTOMA_TOKEN:
        raise ValueError("the gate's own variables never reach an agent, so leave it out")
    return name


def _is_in_working_folder(entry: str) -> bool:
    return files.is_inside(entry, CWD) and "/../" not in entry + "/"


def _quoted(value: object) -> str:
    import json  # few proxies need it

    return json.dumps(value)


def line_to_add(key: str, entries: list[str]) -> str:
    """How a refusal ends. The key is `read`, `write` or `hosts`."""
    listed = _quoted(entries)
    line = f"hosts: {listed}" if key == "hosts" else f"files: {{{key}: {listed}}}"
    return f"to allow it, add `{line}` to the grant"


def named_line(reason: str) -> tuple[str, list[str]] | None:
    """The reverse of `line_to_add`, for a reason that has been recorded."""
    import json

    match = re.search(r"to allow it, add `(?:files: \{(read|write)|(hosts)): (\[.*\])\}?` to the grant\Z", reason)
    try:
        return (match[1] or match[2], list(map(str, json.loads(match[3])))) if match else None
    except (ValueError, RecursionError):
        return None
