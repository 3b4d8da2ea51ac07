"""Reads what `grant apply` is given: grants, roles and ACL rows, from a file, a folder or a text."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from daemon_runtime.admin.acl import PARTS, row_fields
from daemon_runtime.admin.grants.validation import check_keys, clean_grant, is_role
from daemon_runtime.admin.history.changes import Fields, key_of
from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.progress import tracked
from daemon_runtime.policy.entry_checks import GrantError
from daemon_runtime.policy.grant import is_pattern
from daemon_runtime.policy.subject import subject_problem
from daemon_runtime.store.protocol import ACL, GRANT, ROLE

_SUFFIXES = (".yaml", ".yml", ".json")
_WORDS = {GRANT: "grant", ROLE: "role", ACL: "ACL row"}


def type_of(fields: Mapping[str, Any]) -> str:
    if fields.keys() & PARTS and not fields.keys() & {
        "match_sub",
        "aauth_sub",
        "match_thumbprint",
        "role",
        "capabilities",
    }:
        return ACL
    return ROLE if is_role(fields) else GRANT


def clean_item(raw: object) -> Fields:
    if not isinstance(raw, Mapping) or type_of(raw) != ACL:
        return clean_grant(raw)
    check_keys(raw, "row of the ACL", PARTS)
    for part in PARTS:
        if not isinstance(raw.get(part), str):
            raise GrantError(f'an ACL row needs `{part}` as text; write {", ".join(PARTS)}, with "*" for all', part)
    try:
        return {**row_fields(*(raw[part] for part in PARTS))}
    except InputError as error:
        raise GrantError(str(error)) from None


def _clean_once(raw: object, cleaned: dict[bytes, Fields]) -> Fields:
    """Most grants of a fleet differ only in their subject, and checking the rest takes far longer than reading it."""
    subject = raw.get("match_sub") if isinstance(raw, dict) and "aauth_sub" not in raw else None
    if not isinstance(subject, str) or subject_problem(subject) or is_pattern(subject):
        return clean_item(raw)
    assert isinstance(raw, dict)
    if (rest := encode({**raw, "match_sub": None})) not in cleaned:
        cleaned[rest] = clean_item(raw)
    return {**cleaned[rest], "match_sub": subject.strip()}


def read_declared(path: str | Path) -> list[Fields]:
    """Of a folder, every JSON and YAML file in it and below it that is not hidden."""
    if str(path) == "-" or not os.path.isdir(path):
        return declared_in([Document.read(path)])
    if not (files := list(_files_in(path))):
        raise InputError(f"{path} holds no {', '.join(_SUFFIXES)} file; name the folder that holds the grants")
    return declared_in(map(Document.read, tracked(files, "Reading files")))


def _files_in(folder: str | Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        # With `--prune`, a folder that was skipped would end its agents.
        raise InputError(f"cannot read {error.filename} ({error.strerror}); check its permissions")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # Links may lead in a circle.
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in (*names, *folders) if not name.startswith(".")):
            path = os.path.join(parent, name)
            if not os.path.exists(path):
                raise InputError(f"{path} is a link that leads nowhere; mend it, or remove it")
            if name.lower().endswith(_SUFFIXES) and name not in folders:
                yield path


def declared_in(documents: Iterable[Document]) -> list[Fields]:
    """Each document holds one item, or a list of them. The first fault is reported with its line."""
    items: dict[object, tuple[Fields, str]] = {}
    cleaned: dict[bytes, Fields] = {}
    for document in documents:
        found: list[tuple[tuple[int, ...], Any]] = []
        for index, value in enumerate(document.values):
            found += (
                [((index, at), it) for at, it in enumerate(value)] if isinstance(value, list) else [((index,), value)]
            )
        if not found:
            raise InputError(
                f'{document.name} holds no grant; write one as {{"match_sub": "...", "capabilities": [...]}}'
            )
        for place, raw in found:
            try:
                kind = type_of(fields := _clean_once(raw, cleaned))
                first, file = items.setdefault(key_of(kind, fields), (fields, document.name))
                # Two teams may well want the same row.
                if first is not fields and kind != ACL:
                    where = "" if file == document.name else f" in {file}"
                    raise GrantError(f"an earlier {_WORDS[kind]}{where} has the same identity; merge the two")
            except GrantError as error:
                raise InputError(f"{document.where((*place, *error.place))}: {error}") from None
    return [fields for fields, _ in items.values()]
