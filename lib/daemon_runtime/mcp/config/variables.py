"""What `${...}` stands for in each client's file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.real_paths import user_home
from daemon_runtime.base.text_files import read_text

# `claude` also stands for the clients that write their files as it does.
ClientName = Literal["claude", "vscode", "gemini", "roo", "codex"]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_BRACED = (
    rf"\$\{{(?:(?P<name>{_NAME}|/)(?::-(?P<default>[^{{}}]*))?"
    r"|(?P<kind>env|input|file|command|config|workspaceFolder|user_config(?=\.))[:.](?P<subject>[^{}]+))\}"
)
_REFERENCES = {"gemini": re.compile(rf"{_BRACED}|\$(?P<bare>{_NAME})"), "codex": re.compile("(?!)")}
_USUAL = re.compile(_BRACED)
# What a client would ask its user for.
_ASKED = ("input", "user_config")


def _variable(reference: re.Match[str]) -> str | None:
    if reference["kind"] in _ASKED:
        return "GRANTGATE_INPUT_" + re.sub("[^A-Z0-9]", "_", reference["subject"].upper())
    if reference["kind"] == "env":
        return reference["subject"]
    return reference["name"] or reference.groupdict().get("bare")


@dataclass(frozen=True)
class Origin:
    """The file that an entry stands in. The same entry in two files is the same server."""

    client: ClientName = field(default="claude", compare=False)
    file: str = field(default="", compare=False)
    project: str = field(default="", compare=False)
    """The folder that the file belongs to, as .vscode/mcp.json does. Empty for the working folder."""
    input_defaults: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def in_folder(self, folder: str) -> "Origin":
        return replace(self, project=self.project or folder)

    def _place(self, name: str | None, environ: Mapping[str, str]) -> str | None:
        if name in ("workspaceFolder", "workspaceRoot", "workspacePath"):
            return self.project or os.getcwd()
        if name == "workspaceFolderBasename":
            return os.path.basename(self.project or os.getcwd())
        if name in ("CLAUDE_PLUGIN_ROOT", "extensionPath"):
            return environ.get(name) or os.path.dirname(self.file).removesuffix("/.claude-plugin") or None
        if name == "CLAUDE_PROJECT_DIR":
            return environ.get(name) or self.project or os.getcwd()
        if name == "userHome":
            return user_home(environ)
        return "/" if name in ("/", "pathSeparator") else None

    def variables(self, text: str) -> set[str]:
        """The environment variables that `text` reads."""
        names = map(_variable, _REFERENCES.get(self.client, _USUAL).finditer(text))
        return {name for name in names if name and self._place(name, {}) is None}

    def files(self, text: str, environ: Mapping[str, str]) -> list[str]:
        references = _REFERENCES.get(self.client, _USUAL).finditer(text)
        return [self._absolute(it["subject"], environ) for it in references if it["kind"] == "file"]

    def expand(self, text: str, environ: Mapping[str, str]) -> str:
        return _REFERENCES.get(self.client, _USUAL).sub(lambda it: self._value(it, environ), text)

    def expand_places(self, command: str, environ: Mapping[str, str]) -> str:
        """For a shell, which reads the variables itself, and so keeps them off its command line."""
        return _USUAL.sub(lambda it: self._place(it["name"], environ) or it[0], command)

    def path(self, text: str, environ: Mapping[str, str]) -> str:
        return self._absolute(self.expand(text, environ), environ)

    def _absolute(self, path: str, environ: Mapping[str, str]) -> str:
        if path == "~" or path.startswith("~/"):
            path = f"{self._place('userHome', environ)}{path[1:]}"
        return os.path.abspath(os.path.join(self.project, path))

    def _value(self, reference: re.Match[str], environ: Mapping[str, str]) -> str:
        kind, subject, variable = reference["kind"], reference["subject"], _variable(reference)
        if kind == "file":
            return read_text(self._absolute(subject, environ)).strip()
        if variable is None:
            raise InputError(f"only the editor knows `{reference[0]}`; write its value, or ${{env:NAME}}")
        if kind in _ASKED:
            if (answer := environ.get(variable, self.input_defaults.get(subject))) is None:
                raise InputError(f"nobody can be asked for `{reference[0]}` here; set {variable} to its value")
            return answer
        if kind == "env":
            return environ.get(variable, "")
        # As in Claude Code: an unset variable without a default stays as written, and an empty one is empty.
        unset = reference[0] if reference["default"] is None else reference["default"]
        return self._place(variable, environ) or environ.get(variable, unset)
