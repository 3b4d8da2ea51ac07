"""Paths: the entries of `files`, globs over absolute paths, and the places that have rules of their own."""

import re
import unicodedata
from collections.abc import Iterable

from daemon_runtime.policy.calls import ResolvePath, Workspace

CWD, HOME = "${CWD}", "${HOME}"
LONGEST_PATH = 4096

# Of /etc, only what programs need to start and to check certificates: the rest holds other services' secrets.
SYSTEM_PATHS = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store",
    "/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/nsswitch.conf",
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/ca-certificates", "/etc/crypto-policies",
    "/etc/pki/ca-trust", "/etc/pki/tls/certs", "/etc/pki/tls/cert.pem", "/etc/pki/tls/openssl.cnf",
    "/etc/localtime", "/etc/timezone", "/etc/os-release", "/etc/mime.types", "/etc/protocols", "/etc/services",
    "/etc/terminfo", "/etc/fonts",
)  # fmt: skip

# What git, an agent's client, an editor or a login would later run outside the sandbox.
_IN_GIT = ("hooks", "config", "config.worktree", "commondir")
_IN_PROJECT = (".husky", ".githooks", ".claude", ".mcp.json", ".codex", ".cursor", ".gemini", ".vscode")
_IN_HOME = (
    ".claude.json", ".gitconfig", ".config/git", ".ssh", ".profile", ".bashrc", ".bash_profile", ".bash_login",
    ".bash_logout", ".zshenv", ".zprofile", ".zshrc", ".zlogin", ".config/fish", ".config/systemd", ".config/autostart",
)  # fmt: skip
# A `.git` that is a file says where the hooks and the config are.
_RUNS_OUTSIDE = r"/(?:\.git$|\.git/(?:(?:modules|worktrees)/.+/)?(?:{})|{})(?=/|$)".format(
    "|".join(map(re.escape, _IN_GIT)), "|".join(map(re.escape, _IN_PROJECT))
)

_CLASS = r"\[[!^]?+[^/][^\]/]*+\]"
_WILDCARD = rf"[*?]|(?!\[[*?\[]\]){_CLASS}"


def parse_folder(entry: str) -> str:
    """An entry of `files.read` or `files.write`. Raises ValueError with the remedy."""
    folder = _anchored(entry.removesuffix("/**") or "/", f"write an absolute path, or start it with {CWD}/ or {HOME}/")
    if "*" in folder or "?" in folder:
        raise ValueError("name a folder or a file without wildcards, and leave files out with `files.deny`")
    return folder


def parse_glob(entry: str) -> str:
    """An entry of `files.deny`. Raises ValueError with the remedy."""
    if entry.startswith("!"):
        raise ValueError("a deny has no exceptions, so list only what is denied")
    name = entry.removeprefix("./")
    remedy = f'write "**/{name}" for any folder, or "{CWD}/{name}" for the working folder'
    glob = _anchored("/" + entry if entry.startswith("**/") else entry, remedy)
    if re.search(r"[{}\\]", glob.removeprefix(CWD).removeprefix(HOME)):
        raise ValueError("use only *, **, ? and [...], with one entry for each alternative")
    if re.search(r"[*?\[].*/\.\.(/|$)", glob):
        raise ValueError("write it without `..`")
    if re.search(r"[^/]\*\*|\*\*[^/]", glob):
        raise ValueError("put ** between slashes, as in **/*.pem")
    try:
        re.compile(_expression(glob))
    except re.error:
        raise ValueError("write a range from low to high, as in [a-z]") from None
    return glob


def _anchored(entry: str, remedy: str) -> str:
    if len(entry) > LONGEST_PATH or re.search(r"[\x00-\x1f]", entry):
        raise ValueError("write one path, without control characters")
    head, slash, rest = entry.partition("/")
    head = HOME if head == "~" else head
    if re.search(r"\$[{A-Za-z_]", rest) or ("$" in head and head not in (CWD, HOME)):
        raise ValueError(f"only {CWD} and {HOME} expand, and only at the start, so write the path out")
    if head not in ("", CWD, HOME):
        raise ValueError(remedy)
    return (head + slash + rest).rstrip("/") or "/"


def expand(entry: str, workspace: Workspace, *, as_glob: bool = False) -> str:
    head, _, rest = entry.partition("/")
    base = {CWD: workspace.folder, HOME: workspace.home}.get(head, head)
    return normalize(f"{escape(base) if as_glob else base}/{rest}")


def abbreviate(path: str, workspace: Workspace) -> str:
    """The path as a grant would spell it."""
    for variable, folder in ((CWD, workspace.folder), (HOME, workspace.home)):
        if folder != "/" and is_inside(path, folder):
            return variable + path[len(folder) :]
    return path


def normalize(path: str) -> str:
    """Drops `.` and `..` without looking at links."""
    names: list[str] = []
    for name in path.split("/"):
        if name == "..":
            del names[-1:]
        elif name not in ("", "."):
            names.append(name)
    return "/" + "/".join(names)


def is_inside(path: str, folder: str) -> bool:
    """A folder is inside itself."""
    return path.startswith(folder) and (folder == "/" or path[len(folder) : len(folder) + 1] in ("", "/"))


def runs_outside(path: str, root: str) -> bool:
    """Whether a grant to write in `root` leaves `path` out. Naming the place itself grants it."""
    return any(it.end() > len(root) for it in re.finditer(_RUNS_OUTSIDE, path, re.IGNORECASE | re.DOTALL))


def places_that_run(root: str, home: str) -> list[str]:
    """Those at the top of `root`, and the user's own."""
    names = (*(f".git/{name}" for name in _IN_GIT), *_IN_PROJECT)
    places = [normalize(f"{root}/{name}") for name in (_IN_GIT if root.endswith("/.git") else names)]
    return places + [normalize(f"{home}/{name}") for name in (*_IN_HOME, ".claude", ".codex", ".cursor", ".gemini")]


def escape(path: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", path)


def split_glob(glob: str) -> tuple[str, str]:
    """The path before the first name with a wildcard, and the rest, which is empty or starts with a slash."""
    wildcards = (it for it in re.finditer(rf"\[[*?\[]\]|({_WILDCARD})", glob) if it[1])
    cut = next((glob.rindex("/", 0, it.start()) for it in wildcards), len(glob))
    return re.sub(r"\[([*?\[])\]", r"\1", glob[:cut]) or "/", glob[cut:]


def through_links(glob: str, resolve: ResolvePath) -> str:
    start, rest = split_glob(glob)
    return escape(resolve(start) or start).rstrip("/") + rest or "/"


class PathGlobs:
    """Absolute globs. Each also covers all that is below what it matches, in any letter case and Unicode form."""

    def __init__(self, globs: Iterable[str]) -> None:
        self.globs = tuple(globs)
        self._patterns = [re.compile(_expression(_folded(glob))) for glob in self.globs]
        # A search tests every file of a tree, and most have none of the text that a glob spells out.
        self._any_text = re.compile("|".join(re.escape(_fixed_text(_folded(glob))) for glob in self.globs))
        self._starts = [(_folded(start), bool(rest)) for start, rest in map(split_glob, self.globs)]

    def match(self, path: str) -> str | None:
        """The first glob that covers the path."""
        path = _folded(path)
        if not self._any_text.search(path):
            return None
        for glob, pattern in zip(self.globs, self._patterns, strict=True):
            if pattern.match(path):
                return glob
        return None

    def may_hold(self, folder: str) -> list[str]:
        """The globs that could match something below the folder."""
        folder = _folded(folder)
        return [
            glob
            for glob, (start, goes_on) in zip(self.globs, self._starts, strict=True)
            if is_inside(start, folder) or (goes_on and is_inside(folder, start))
        ]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _fixed_text(glob: str) -> str:
    """What every path that it matches holds. The end of a glob says more than the folder that it starts in."""
    texts = (max(re.split(rf"{_CLASS}|[*?]", name), key=len) for name in reversed(glob.split("/")))
    return next(filter(None, texts), "")


def _expression(glob: str) -> str:
    """The earliest match of each piece is as good as any, so atomic groups keep an agent's path from backtracking."""
    first, *later = (
        "".join(f"/{_name_expression(name)}(?=/|\\Z)" for name in piece.split("/") if name)
        for piece in re.split(r"/\*\*(?=/|$)", glob)
    )
    return first + "".join(f"(?>(?:/[^/]*+)*?{piece})" for piece in later)


def _name_expression(name: str) -> str:
    pieces = [""]
    for token in re.findall(rf"{_CLASS}|.", name, re.DOTALL):
        if token == "*":
            pieces.append("")
        elif token == "?":
            pieces[-1] += "[^/]"
        elif len(token) == 1:
            pieces[-1] += re.escape(token)
        else:
            negated = token[1] in "!^"
            members = re.escape(token[1 + negated : -1]).replace(r"\-", "-")
            # Its author may as well mean a name with brackets, such as `[id]`.
            pieces[-1] += f"(?:{re.escape(token)}|[{'^/' * negated}{members}])"
    first, *later = pieces
    return first + "".join(f"(?>[^/]*?{it})" for it in later[:-1]) + "".join(f"[^/]*{it}" for it in later[-1:])
