"""Brings a project's instructions, skills and sub-agents along on an enforced run.

The client is given copies that hold only text: the originals may also name hooks, servers and approvals.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.files import PathGlobs, is_inside

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gated_run import GatedRun

# The copies load as a plugin, and the client puts its name before theirs.
PREFIX = "project:"
MENTION = re.compile(r"(?<![A-Za-z0-9])@")
"""Where `@path` may make the client read a file with no tool call."""

_INSTRUCTIONS = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_SKILL_KEYS = (
    "name", "description", "when_to_use", "argument-hint", "arguments", "disable-model-invocation", "user-invocable",
    "disallowed-tools", "model", "effort", "context", "agent",
)  # fmt: skip
_AGENT_KEYS = ("name", "description", "tools", "disallowedTools", "model", "effort", "maxTurns", "color", "skills")
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
# Code is matched too, so that it is left alone.
_IMPORT = re.compile(r"^```.*?^```|`[^`\n]*`|(?<![^\s(*_])@((?:[^\s\\`]|\\ )+)", re.DOTALL | re.MULTILINE)
_MOST_BYTES, _MOST_FILES = 1 << 20, 2000


def project_folders(workspace: Workspace) -> list[Path]:
    """From the top of the repository down to the working folder."""
    folder = Path(workspace.folder)
    top = next(
        (it for it in (folder, *folder.parents) if (it / ".git/HEAD").exists() or (it / ".git").is_file()), folder
    )
    return [it for it in reversed((folder, *folder.parents)) if it.is_relative_to(top)]


class Project:
    """Only files that the agent may read are taken, since it may have left a link in one's place."""

    def __init__(self, run: "GatedRun") -> None:
        self._run, self._denied, self._files_left = run, PathGlobs(run.view.deny), _MOST_FILES
        # Not in the home: the client loads nothing from where its rules deny reading.
        self._copies = run.runtime / "project"
        self._copies.mkdir()
        if run.sandbox:
            run.sandbox.additions.given.append(str(self._copies))
        self.agents: list[str] = []
        self.flags: list[str] = []
        self.variables: dict[str, str] = {}
        folders = project_folders(run.workspace)
        if instructions := "\n\n".join(self._instructions(folders)):
            self._write("instructions/CLAUDE.md", instructions)
            self.flags.append(f"--add-dir={self._copies / 'instructions'}")
            self.variables["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
        for folder in folders:
            self._copy_agents(folder / ".claude/agents")
        for folder in folders:
            self._copy_skills(folder / ".claude")
        if (plugin := self._copies / "plugin").exists():
            self._write("plugin/.claude-plugin/plugin.json", json.dumps({"name": PREFIX.rstrip(":")}))
            self.flags.append(f"--plugin-dir={plugin}")

    def _read(self, path: Path) -> str | None:
        try:
            # What is checked is the file that was opened, whatever its path leads to by then.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                real = os.path.realpath(path)
                if not (os.path.isfile(real) and os.path.samestat(os.fstat(file.fileno()), os.lstat(real))):
                    return None
                content = file.read(_MOST_BYTES + 1) if self._may_read(real) else None
        except (OSError, ValueError):
            return None
        if content is None:
            return None
        self._files_left -= 1
        if len(content) > _MOST_BYTES or self._files_left < 0:
            raise InputError(f"{path} is over 1 MiB, or one of over {_MOST_FILES} files of instructions; shorten them")
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return content.decode(encoding, errors="replace").replace("\r\n", "\n")

    def _may_read(self, real: str) -> bool:
        run, event = self._run, {"tool_name": "Read", "tool_input": {"file_path": real}}
        is_granted = any(is_inside(real, root) for root in run.view.read)
        return is_granted and not self._denied.match(real) and not run.protected.touched_by(event)

    def _write(self, name: str, text: str) -> None:
        (path := self._copies / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")

    def _instructions(self, folders: list[Path]) -> Iterator[str]:
        pending: list[Path] = []
        for folder in folders:
            pending += [folder / name for name in _INSTRUCTIONS if (folder / name).exists()] or [folder / "AGENTS.md"]
            pending += sorted((folder / ".claude/rules").rglob("*.md"))
        seen = set()
        for path in pending:
            if (real := os.path.realpath(path)) not in seen and (text := self._read(path)):
                seen.add(real)
                text, imports = _without_imports(text)
                home = self._run.workspace.home
                pending += (path.parent / re.sub("^~(?=/)", lambda _: home, name) for name in imports)  # noqa: B023
                yield f"Contents of `{path}`:\n\n{text}"

    def _copy_agents(self, folder: Path) -> None:
        for path in sorted(folder.rglob("*.md")):
            if text := self._read(path):
                fields, body = _split(text)
                self.agents.append(name := _plain(fields.get("name") or path.stem))
                self._write(f"plugin/agents/{name}.md", _join(fields | {"name": name}, _AGENT_KEYS, body))

    def _copy_skills(self, folder: Path) -> None:
        found = [(path, path.stem) for path in sorted((folder / "commands").rglob("*.md"))]
        found += [(path / "SKILL.md", path.name) for path in sorted((folder / "skills").glob("*"))]
        for path, name in found:
            if text := self._read(path):
                fields, body = _split(text)
                fields["name"] = name = _plain(name)
                fields.setdefault("description", body.strip().partition("\n")[0][:200])
                if fields.get("agent") in self.agents:
                    fields["agent"] = PREFIX + fields["agent"]
                body = _without_imports(body)[0].replace("${CLAUDE_SKILL_DIR}", str(path.parent))
                note = f"This skill's other files are in `{path.parent}`, not in the folder named above.\n\n"
                self._write(f"plugin/skills/{name}/SKILL.md", _join(fields, _SKILL_KEYS, note + body))


def _plain(name: object) -> str:
    return re.sub(r"[^\w-]", "-", str(name))[:64]


def _without_imports(text: str) -> tuple[str, list[str]]:
    """With each `@path` made code, which the client does not follow, and the paths."""
    imports = [it[1].replace("\\ ", " ").partition("#")[0].rstrip(".,;:)*") for it in _IMPORT.finditer(text) if it[1]]
    return _IMPORT.sub(lambda it: f"`{it[1]}`" if it[1] else it[0], text), [it for it in imports if "\0" not in it]


def _split(text: str) -> tuple[dict[str, Any], str]:
    from daemon_runtime.base.documents import Document  # YAML is slow to import

    if not (front := _FRONT_MATTER.match(text)):
        return {}, text
    with suppress(InputError):
        if (values := Document(front[1], "front matter").values) and isinstance(values[0], dict):
            return values[0], text[front.end() :]
    # Many descriptions hold a colon, which the client takes and YAML does not.
    lines = re.findall(r"^([\w-]+):[ \t]*(.*(?:\n[ \t-].*)*)", front[1], re.MULTILINE)
    return {key: _loosely(value) for key, value in lines}, text[front.end() :]


def _loosely(value: str) -> str | list[str]:
    if value.startswith(("\n", "[")):
        return [item.strip(" \t-\"'") for item in re.split(r"[\n,]", value.strip("[]")) if item.strip()]
    return " ".join(value.split())


def _join(fields: Mapping[str, Any], keys: tuple[str, ...], body: str) -> str:
    # Three dashes in a value would end the front matter before the keys that limit its tools.
    values = {key: json.dumps(fields[key], ensure_ascii=False) for key in keys if fields.get(key) is not None}
    lines = "".join(f"{key}: {value}\n".replace("---", "\\x2d--") for key, value in values.items())
    return f"---\n{lines}---\n{body}"
