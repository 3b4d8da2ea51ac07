"""The deny rules in the user's and the project's settings. An enforced run loads nothing else of those files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.text_files import read_text
from daemon_runtime.dispatch.hook import json_object
from daemon_runtime.dispatch.project import PREFIX, project_folders
from daemon_runtime.policy.calls import Workspace


def inherited_rules(workspace: Workspace, config_folder: str) -> dict[str, list[str]]:
    """Under `deny` and `ask`. With nobody to ask, the client refuses both."""
    sources = {Path(config_folder, "settings.json"): config_folder}
    for folder in project_folders(workspace):
        sources |= {folder / ".claude" / name: str(folder) for name in ("settings.json", "settings.local.json")}
    rules: dict[str, list[str]] = {"deny": [], "ask": []}
    for path, root in sources.items():
        if not os.path.isfile(path) or not (text := read_text(path).strip()):
            continue
        settings = json_object(text)
        permissions = None if settings is None else settings.get("permissions") or {}
        for kind, found in rules.items():
            listed = permissions.get(kind) or [] if isinstance(permissions, dict) else None
            if not isinstance(listed, list) or not all(isinstance(rule, str) for rule in listed):
                raise InputError(
                    f"the deny rules of {path} cannot be read;"
                    f" make it plain JSON, with `permissions.{kind}` a list of strings"
                )
            found += (spelling for rule in listed for spelling in _spellings(rule.strip(), root))
    return rules


def _spellings(rule: str, root: str) -> Iterator[str]:
    """What means the same in our settings file as the rule did in its own."""
    if anchored := re.fullmatch(r"(Read|Edit|Write|NotebookEdit|Glob|Grep)\((/(?!/).*)\)", rule):
        # One slash starts at the folder that the settings belong to.
        escaped = re.sub(r"[\\*?\[\]]", r"\\\g<0>", root.rstrip("/"))
        yield f"{anchored[1]}(/{escaped}{anchored[2]})"
        return
    yield rule
    if named := re.fullmatch(r"(Skill|Agent|Task)\((.+)\)", rule):
        yield f"{named[1]}({PREFIX}{named[2]})"
