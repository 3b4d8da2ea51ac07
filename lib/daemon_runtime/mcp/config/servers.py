"""A config's entry, whichever client it was written for."""

import re
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.config.variables import Origin
from daemon_runtime.mcp.env_file import read_env_file
from daemon_runtime.mcp.remote.access import Access, OAuthClient
from daemon_runtime.mcp.tool_filter import ToolFilter


class _ServerEntry(Struct, frozen=True, kw_only=True):
    alias: str | None = None
    """The entry's key, where its proxy was given another `--server-name`. Grants go by `name`."""
    tools: ToolFilter = ToolFilter()
    start_seconds: float = 0
    """How long its entry says that it may take to start."""
    client_options: Mapping[str, Any] = {}
    """The keys that are the client's business, as Claude Code reads them: `timeout` is in milliseconds."""
    proxy_env: Mapping[str, str] = {}
    """What an entry that was already wrapped set for its proxy, less the identity."""
    origin: Origin = Origin()

    def strings(self) -> list[str]:
        """All that the server is given."""
        raise NotImplementedError

    def variables(self) -> set[str]:
        """The environment variables that the entry reads."""
        return {name for text in (*self.strings(), *self.proxy_env.values()) for name in self.origin.variables(text)}

    def secret_files(self, environ: Mapping[str, str]) -> list[str]:
        """The files from which the entry takes secrets."""
        return [path for text in self.strings() for path in self.origin.files(text, environ)]

    def _file(self, written: str | None, environ: Mapping[str, str]) -> list[str]:
        try:
            return [self.origin.path(written, environ)] if written else []
        except InputError:
            return []  # Its server cannot start, which must not stop a run that does not need it.

    def in_folder(self, folder: str) -> Self:
        """For a run that works in `folder`, which then stands in for the project if the file belongs to none."""
        return replace(self, origin=self.origin.in_folder(folder))

    def _expand_values(self, values: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
        return {name: self.origin.expand(value, environ) for name, value in values.items()}

    def _expanded(self, environ: Mapping[str, str]) -> Self:
        raise NotImplementedError

    def expanded(self, environ: Mapping[str, str]) -> Self:
        """With variables and files read. Raises InputError if one that it needs is missing."""
        try:
            return self._expanded(environ)
        except InputError as error:
            raise InputError(f"server `{getattr(self, 'name', '')}`: {error}") from None


class StdioServer(_ServerEntry, frozen=True):
    name: str
    command: str
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    env_file: str | None = None
    """Once expanded, its variables are in `env`, and so are those of `env_vars`."""
    env_vars: tuple[str, ...] = ()
    """Variables to hand on under their own names."""
    unset: tuple[str, ...] = ()
    """Variables that it must not inherit."""

    def __repr__(self) -> str:
        return f"StdioServer({self.name!r})"

    def strings(self) -> list[str]:
        return [self.command, *self.args, *self.env.values(), *filter(None, [self.cwd, self.env_file])]

    def variables(self) -> set[str]:
        return super().variables() | set(self.env_vars)

    def secret_files(self, environ: Mapping[str, str]) -> list[str]:
        return super().secret_files(environ) + self._file(self.env_file, environ)

    def _expanded(self, environ: Mapping[str, str]) -> Self:
        origin = self.origin
        env = {name: environ[name] for name in self.env_vars if name in environ}
        env |= read_env_file(origin.path(self.env_file, environ)) if self.env_file else {}
        # These two editors start a project's servers in its folder, wherever they were started themselves.
        usual = origin.project if origin.client in ("vscode", "roo") else None
        return replace(
            self,
            command=origin.expand(self.command, environ),
            args=tuple(origin.expand(argument, environ) for argument in self.args),
            env={name: it for name, it in env.items() if name not in self.unset}
            | self._expand_values(self.env, environ),
            cwd=origin.path(self.cwd, environ) if self.cwd else usual or None,
            env_file=None,
            env_vars=(),
        )

    def for_proxy(self) -> dict[str, Any]:
        """Once expanded: what a dispatcher hands to the server's proxy, as JSON."""
        started = {"command": [self.command, *self.args], "env": dict(self.env), "cwd": self.cwd, "unset": self.unset}
        return started | {"tools": to_builtins(self.tools)}


class HttpServer(_ServerEntry, frozen=True):
    name: str
    url: str
    headers: Mapping[str, str] = {}
    access: Access = Access()
    bearer_variable: str | None = None
    """Once expanded, this and `header_variables` are in `headers`."""
    header_variables: Mapping[str, str] = {}
    """Headers that are sent if their variable is set."""

    def __repr__(self) -> str:
        return f"HttpServer({self.name!r})"

    def strings(self) -> list[str]:
        return [self.url, *self.headers.values(), *filter(None, asdict(self.access.oauth).values())]

    def variables(self) -> set[str]:
        read_by_helper = re.findall(r"\$\{?([A-Za-z_]\w*)", self.access.headers_helper)
        named = filter(None, [self.bearer_variable, *self.header_variables.values()])
        return super().variables() | {*named, *(it for it in read_by_helper if Origin().variables(f"${{{it}}}"))}

    def secret_files(self, environ: Mapping[str, str]) -> list[str]:
        return super().secret_files(environ) + self._file(self.access.oauth.private_key_file, environ)

    def _expanded(self, environ: Mapping[str, str]) -> Self:
        origin, access = self.origin, self.access
        headers = self._expand_values(self.headers, environ)
        headers |= {name: environ[it] for name, it in self.header_variables.items() if environ.get(it, "").strip()}
        if self.bearer_variable:
            if not environ.get(self.bearer_variable):
                raise InputError("`bearer_token_env_var` names a variable that is not set; set it to the token")
            headers["Authorization"] = f"Bearer {environ[self.bearer_variable]}"
        oauth = self._expand_values(asdict(access.oauth), environ)
        if access.oauth.private_key_file:
            oauth["private_key_file"] = origin.path(access.oauth.private_key_file, environ)
        helper = origin.expand_places(access.headers_helper, environ)
        access = replace(
            access,
            name=self.name,
            config=origin.file or access.config,
            headers_helper=helper,
            oauth=OAuthClient(**oauth),
        )
        url = origin.expand(self.url, environ)
        return replace(self, url=url, headers=headers, access=access, bearer_variable=None, header_variables={})

    def for_proxy(self) -> dict[str, Any]:
        """Once expanded: what a dispatcher hands to the server's proxy, as JSON."""
        reached = {"url": self.url, "headers": dict(self.headers), "access": to_builtins(self.access)}
        return reached | {"tools": to_builtins(self.tools)}


Server = StdioServer | HttpServer
