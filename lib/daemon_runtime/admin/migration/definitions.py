"""Finds agent definitions in files, folders and the store, and reads their subjects and tool lists."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.admin.migration.scoped_rules import granted_folders
from daemon_runtime.admin.migration.tool_lists import GrantEntry, ToolNames, checked, split_list
from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.spelling import near_miss, snake_case
from daemon_runtime.base.text_files import read_text
from daemon_runtime.policy.calls import KINDS
from daemon_runtime.policy.subject import checked_subject
from daemon_runtime.store.protocol import EntityStore

DEFINITION = "agent_definition"

# The first that has a value counts. `allowed-tools` and `allowedTools` are spellings of the second.
_LIST_KEYS = ("tool_allowlist", "allowed_tools", "tools")
_SUBJECT_KEYS = ("aauth_sub", "name")
_DENY_KEY = "disallowed_tools"
_READ_KEYS = (*_SUBJECT_KEYS, *_LIST_KEYS, _DENY_KEY, "permissions")
# In JSON or YAML, they tell an agent from anything else that has a name.
_AGENT_KEYS = ("aauth_sub", "prompt", "system_prompt", "instructions")
_PERMISSIONS_KEYS = ("allow", "ask", "deny", "additional_directories", "default_mode")
_ALLOWED_BY_MODE = {"acceptEdits": ("Edit", "Write"), "bypassPermissions": ("*",)}
_DATA_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml")
_SUFFIXES = (".md", ".markdown", *_DATA_SUFFIXES)
_SKIPPED_FOLDERS = (".git", "node_modules")
_OPENING = re.compile(r"\s*+(?:(?><!--.*?-->)\s*+)*+---[ \t]*\n", re.DOTALL)
_CLOSING = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)


class Unmapped(Struct, frozen=True):
    """Something that was not turned into a capability."""

    source: str
    reason: str
    entry: str | None = None

    def __str__(self) -> str:
        place = "" if self.reason.startswith(self.source) else f"{self.source}: "
        return place + (f"cannot map `{self.entry}`: " if self.entry else "") + self.reason


class AgentDefinition(Struct, frozen=True):
    source: str
    """A file, with the line of its list, or an entity."""
    subject: str | None
    entries: list[str] | None = None
    """None where there is no list to go by."""
    problems: tuple[Unmapped, ...] = ()
    disallowed: tuple[str, ...] = ()
    asked: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    """Those that it works in beside the working folder."""
    notes: tuple[str, ...] = ()
    file_name: str = ""
    """What a slash command or a skill goes by, if it has no `name`."""
    is_settings: bool = False
    is_broken: bool = False
    """It could not be read, and may hold a deny."""


def read_paths(paths: Iterable[str]) -> list[AgentDefinition]:
    """Every file gives at least one result, so that none is passed over in silence."""
    files: dict[str, str] = {}
    for file in (file for path in paths for file in _files(path)):
        files.setdefault(os.path.realpath(file), file)
    return [it for file in tracked(files.values(), "Reading files") for it in _read_file(file)]


def read_entities(store: EntityStore) -> list[AgentDefinition]:
    entities = store.entities(DEFINITION)
    return [_definition(entity.snapshot, f"{DEFINITION} {entity.entity_id}", is_agent=True) for entity in entities]


def _files(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        if path != "-" and not os.path.exists(path):
            raise InputError(f"there is no file or folder {path}; check its name")
        yield path
        return

    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(folder))
        unseen = (name for name in folders if os.path.realpath(os.path.join(folder, name)) not in seen)
        folders[:] = sorted(name for name in unseen if name not in _SKIPPED_FOLDERS)
        yield from (os.path.join(folder, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES))


def _read_file(path: str) -> list[AgentDefinition]:
    text = None
    try:
        if (text := read_text(path)).strip():
            return parse_definitions(text, path)
        return [AgentDefinition(path, None, problems=(Unmapped(path, "it is empty; list tools in it, or remove it"),))]
    except InputError as error:
        has_comment = path.endswith(".json") and re.search(r"(?m)^[ \t]*/[/*]", text or "")
        reason = "JSON has no comments; remove them" if has_comment else str(error).removeprefix(f"{path}: ")
        is_settings = "settings" in os.path.basename(path)
        return [AgentDefinition(path, None, problems=(Unmapped(path, reason),), is_broken=is_settings)]


def parse_definitions(text: str, name: str) -> list[AgentDefinition]:
    """Markdown with front matter, or JSON or YAML that holds definitions or their entities. Pure."""
    path, file_name = Path(name), ""
    if name.lower().endswith(".jsonl") and text.lstrip().startswith("{"):
        document = Document("[" + re.sub(r"\}(?=[ \t]*\n\s*+\{)", "},", text) + "]", name)
    elif name.lower().endswith(_DATA_SUFFIXES) or text.lstrip().startswith(("{", "[{", "[\n")):
        document = Document(_quote_stars(text), name)
    else:
        document = _front_matter(text, name)
        file_name = path.absolute().parent.name if path.name == "SKILL.md" else path.stem.removesuffix(".prompt")
    is_agent = bool(file_name) and path.name != "SKILL.md" and "commands" not in path.parts[-3:]
    definitions = []
    for index, value in enumerate(document.values):
        for place, item in _items(value, (index,)):
            if not isinstance(item, Mapping):
                raise InputError("it holds something other than definitions; give each a `name` and a `tools` list")
            key = next(iter(_keys(item, (*_LIST_KEYS, "permissions"))), "")
            source, own_name = document.where((*place, key)), "" if name == "-" else file_name
            definitions.append(_definition(item, source, is_agent=is_agent or "snapshot" in place, file_name=own_name))
    if not definitions:
        raise InputError("it holds no definition; give it a `name` and a `tools` list")
    return definitions


def _items(value: Any, place: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Also takes a store's own listing: {"entities": [{"snapshot": ...}]}."""
    inner = next((key for key in ("entities", "snapshot") if isinstance(value, dict) and key in value), None)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _items(item, (*place, index))
    elif inner and not _keys(value, _LIST_KEYS):
        yield from _items(value[inner], (*place, inner))
    else:
        yield place, value


def _front_matter(text: str, name: str) -> Document:
    if not (opening := _OPENING.match(text)):
        raise InputError("it has no front matter; start it with a line of ---, if it defines an agent")
    if not (closing := _CLOSING.search(text, opening.end())):
        raise InputError("its front matter never ends; close it with a line of ---")
    matter, first_line = _quote_stars(text[opening.end() : closing.start()]), opening[0].count("\n") + 1
    try:
        return Document(matter, name, first_line)
    except InputError:
        # Claude Code takes a `description` with colons in it, which is not YAML. Such keys are none of our concern.
        return Document(_without_other_keys(matter), name, first_line)


def _quote_stars(text: str) -> str:
    """People write `tools: *`, which YAML takes for a broken alias."""
    return re.sub(r"(?m)^([\w-]++: *+\[?| *+- ++)\*(?=\]? *+(?:#|$))", r"\1'*'", text)


def _without_other_keys(matter: str) -> str:
    lines, is_ours = [], False
    for line in matter.split("\n"):
        if key := re.match(r"""["']?(\w[\w -]{0,80})["']?:""", line):
            is_ours = snake_case(key[1]) in _READ_KEYS
        lines.append(line if is_ours else "")
    return "\n".join(lines)


def _keys(fields: Mapping[str, Any], wanted: Iterable[str]) -> list[str]:
    """Those that have a value, in the order of `wanted`, in whatever case style they are written."""
    given = [key for key, value in fields.items() if not _is_blank(value)]
    spellings = [(snake_case(key), key) for key in sorted(given, key=lambda key: key not in _READ_KEYS)]
    return [key for name in wanted for spelling, key in spellings if spelling == name]


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _definition(fields: Mapping[str, Any], source: str, *, is_agent: bool, file_name: str = "") -> AgentDefinition:
    """With `is_agent`, one that lists no tools may use any. Elsewhere a `name` may be that of a skill or a package."""
    subject, keys = None, _keys(fields, _LIST_KEYS)
    permissions = next((fields[key] for key in _keys(fields, ["permissions"])), None)
    try:
        subject = _subject(fields)
        denied = [entry for key in _keys(fields, [_DENY_KEY]) for entry in split_list(fields[key])]
        if keys:
            entries = split_list(fields[keys[0]])
        elif isinstance(permissions, Mapping) or (denied and not subject):
            entries = []
        elif subject and (is_agent or _keys(fields, _AGENT_KEYS)):
            entries = ["*"]
        else:
            problem = Unmapped(source, "it lists no tools; add `tools`, `allowed-tools` or `permissions`")
            return AgentDefinition(source, None, problems=(problem,))
        unread = (Unmapped(source, f"`{key}` is not read, since `{keys[0]}` wins; keep one list") for key in keys[1:])
        is_command = file_name and not _keys(fields, ["tools"])
        definition = AgentDefinition(
            source,
            subject,
            entries,
            tuple(unread),
            tuple(denied),
            file_name=checked_subject(file_name) if is_command else "",
        )
        return _with_settings(definition, fields, permissions) if isinstance(permissions, Mapping) else definition
    except InputError as error:
        return AgentDefinition(source, subject, problems=(Unmapped(source, str(error)),), is_broken=True)


def _with_settings(
    definition: AgentDefinition, fields: Mapping[str, Any], permissions: Mapping[str, Any]
) -> AgentDefinition:
    """Claude Code's `permissions`, in which each item is one rule, whatever it holds."""

    def listed(holder: Mapping[str, Any], name: str) -> list[str]:
        lists = [holder[key] for key in _keys(holder, [name])]
        if not all(isinstance(its, list) and all(isinstance(it, str) for it in its) for its in lists):
            raise InputError(f'`{_keys(holder, [name])[0]}` is not a list of text; write it as in ["Read", "Edit"]')
        return list(dict.fromkeys(it.strip() for its in lists for it in its if it.strip()))

    known = _keys(permissions, _PERMISSIONS_KEYS)
    strays = [key for key, it in permissions.items() if key not in known and isinstance(it, list | dict) and it]
    if meant := next(filter(None, (near_miss(key, ("deny", "denied", "ask")) for key in strays)), None):
        raise InputError(f"`permissions` has a key much like `{meant}`; write `allow`, `ask` or `deny`")
    unread = [*(f"permissions.{key}" for key in strays), *_keys(fields, ["sandbox"])]
    problems = [
        Unmapped(definition.source, f"`{key}` is not read; write what it says into the grant") for key in unread
    ]
    folders = []
    for folder in listed(permissions, "additional_directories"):
        try:
            folders += granted_folders("/" + folder if folder.startswith("/") else folder)
        except InputError as error:
            problems.append(Unmapped(definition.source, str(error), folder))
    mode = next((str(permissions[key]) for key in _keys(permissions, ["default_mode"])), "")
    ignored = (f"Read({it})" for it in listed(fields, "ignore_patterns"))
    return replace(
        definition,
        entries=[*(definition.entries or ()), *listed(permissions, "allow"), *_ALLOWED_BY_MODE.get(mode, ())],
        asked=tuple(listed(permissions, "ask")),
        disallowed=(*definition.disallowed, *listed(permissions, "deny"), *ignored),
        folders=tuple(folders),
        problems=(*definition.problems, *problems),
        notes=("settings do not list what the client runs unasked, such as Read; `grantgate migrate learn` adds that",),
        is_settings=True,
    )


def _subject(fields: Mapping[str, Any]) -> str | None:
    if not (keys := _keys(fields, _SUBJECT_KEYS)):
        return None
    if not isinstance(subject := fields[keys[0]], str):
        raise InputError(f"`{keys[0]}` is not text; put it in quotes")
    return checked_subject(subject)


def read_mapping(path: str | Path, names: ToolNames) -> dict[str, list[GrantEntry]]:
    """What entries mean: {entry: target or [targets]}. An empty list drops the entry on purpose."""
    document = Document.read(path)
    if len(document.values) != 1 or not isinstance(document.values[0], dict):
        raise InputError(f"{document.name} is not a mapping; write lines such as `ledger_read: ledger:read`")
    mapping = {}
    for entry, targets in document.values[0].items():
        try:
            listed = targets if isinstance(targets, list) else [targets]
            mapping[entry.strip()] = [it for target in listed for it in _target(target, names)]
        except InputError as error:
            raise InputError(f"{document.where((0, entry))}: `{entry}`: {error}") from None
    return mapping


def _target(target: object, names: ToolNames) -> list[GrantEntry]:
    if not isinstance(target, str) or "," in target.partition("(")[0]:
        raise InputError("it names no one tool; give it SERVER:TOOL, a [list] of those, or [] to drop it")
    server, colon, _ = target.partition(":")
    if colon and "(" not in server and server.lower() not in (*KINDS, "bash"):
        return [checked({"op": f"tool:{target}"})]
    return names.resolve(target.strip())
