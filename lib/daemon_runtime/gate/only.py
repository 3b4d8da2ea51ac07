"""Reads `--only`: a second set of capabilities, which every call of one run must satisfy too."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import EncodeError

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.entry_checks import GrantError, clean_entry
from daemon_runtime.policy.role import parse_narrowing

Only = str | os.PathLike[str] | Mapping[str, Any]
"""A file's path, or what the file would hold."""

# It travels in the run's token, and so in an HTTP header.
_MOST_BYTES = 4096


def only_text(only: Only) -> str:
    """Its canonical JSON, as a claim carries it. Raises InputError, with the line if it is a file."""
    if isinstance(only, Mapping):
        try:
            return _checked(exact_json.plain_copy(dict(only)))
        except (TypeError, EncodeError, GrantError, *exact_json.DECODE_ERRORS) as error:
            raise InputError(f"`only`: {error}") from None
    from daemon_runtime.base.documents import Document  # YAML is slow to import

    document = Document.read(os.fspath(only))
    if len(document.values) != 1:
        raise InputError(f'{document.name} must hold one object, as in {{"capabilities": ["builtin:Read"]}}')
    try:
        return _checked(document.values[0])
    except GrantError as error:
        raise InputError(f"{document.where((0, *error.place))}: {error}") from None


def _checked(raw: Any) -> str:
    try:
        permissions = parse_narrowing(raw, "")
    except InputError as error:
        # Messages quote the key at fault first.
        raise GrantError(str(error), *str(error).partition("`")[2].partition("`")[0].split(".")) from None
    if "capabilities" not in raw:
        raise GrantError("there are no `capabilities`, which could mean none or all; list what this run may call")
    fields = dict(raw)
    for key, entries in (("capabilities", permissions.capabilities), ("deny", permissions.deny)):
        if key in raw:
            fields[key] = [clean_entry(entry, key, at) for at, entry in enumerate(entries)]
    if len(text := exact_json.canonical(fields)) > _MOST_BYTES:
        raise GrantError(f"it is over {_MOST_BYTES} bytes as JSON; move what every run shares into the grant")
    return text.decode()
