"""The paths and domains inside Claude Code's rules, as in `Edit(src/**)`, in a grant's words. Pure.

What permits is read strictly, and what denies or asks generously. Each function raises InputError.
"""

import re

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.files import CWD, HOME, parse_folder, parse_glob
from daemon_runtime.policy.hosts import parse_host_rule

_MOST_ALTERNATIVES = 64


def _anchor(pattern: str) -> tuple[str, str]:
    """Where it starts, and the rest. Two slashes mean the root, and one the project."""
    if re.match(r"[A-Za-z]:[/\\]", pattern) or "\\" in pattern.replace("\\ ", " "):
        raise InputError("it is a Windows path or has an escape; write it with plain slashes")
    start = re.match(r"(?:(//)|(~|\$HOME|\$\{HOME\})(?:/|$)|(?:\.|\$\{?CLAUDE_PROJECT_DIR\}?)(?:/|$)|/)?", pattern)
    assert start
    rest = re.sub(r"(?:(?:^|/)\*{0,2})+$", "", pattern[start.end() :].replace("\\ ", " "))
    return "" if start[1] else HOME if start[2] else CWD, rest


def _alternatives(pattern: str) -> list[str]:
    found, pending = [], [pattern]
    for text in pending:
        if len(pending) > _MOST_ALTERNATIVES:
            raise InputError("it has too many alternatives; write one rule for each")
        if braces := re.search(r"(?<!\$)\{([^{}]*)\}", text):
            pending += (text[: braces.start()] + it.strip() + text[braces.end() :] for it in braces[1].split(","))
        else:
            found.append(text)
    return found


def granted_folders(pattern: str) -> list[str]:
    try:
        return [parse_folder("/".join(_anchor(it))) for it in _alternatives(pattern)]
    except ValueError:
        raise InputError("`files` takes no wildcard inside a path; name the whole folder, or each file") from None


def denied_globs(pattern: str) -> list[str]:
    """As in .gitignore, a lone name matches at any depth. The working folder itself stands for everything."""
    if pattern.startswith("!"):
        return []
    globs = []
    for text in _alternatives(pattern):
        start, rest = _anchor(text)
        rest = "/".join(it if it == "**" else re.sub(r"\*+", "*", it) for it in rest.split("/"))
        if start != CWD or not rest:
            globs.append(f"{start}/{rest}")
        elif text.startswith("/"):
            # People who write one slash often mean the root.
            globs += [f"{CWD}/{rest}", f"/{rest}"]
        else:
            globs.append(
                rest if rest.startswith("**/") else f"{CWD}/{'' if '/' in rest or rest == '..' else '**/'}{rest}"
            )
    try:
        return [it if it.startswith("**/") else parsed for it in globs if (parsed := parse_glob(it))]
    except ValueError as error:
        raise InputError(f"`files.deny` cannot hold it; {error}") from None


def path_pattern(pattern: str) -> str:
    """Matches a path that has the rule's names in their order, wherever it starts."""

    def expression(name: str) -> str:
        return "[^/]*".join(map(re.escape, re.split(r"\*+|\?|\[[^\]]*\]", name)))

    ways = ([it for it in _anchor(text)[1].split("/") if it not in ("", "**", "..")] for text in _alternatives(pattern))
    return "(.*/)?({})(/.*)?".format("|".join("/(.*/)?".join(map(expression, it)) or ".*" for it in ways))


def domain_of(scope: str) -> str:
    key, _, domain = (it.strip().lower() for it in scope.partition(":"))
    try:
        if key != "domain" or "/" in domain:
            raise ValueError("write it as WebFetch(domain:docs.example.org)")
        parse_host_rule(domain)
    except ValueError as error:
        raise InputError(f"it names no host; {error}") from None
    return domain


def url_pattern(domain: str) -> str:
    host = "[^/?#]*".join(map(re.escape, domain.split("*")))
    return rf"(?i)[a-z]+:[/\\]*([^/?#]*@)?{host}\.?(:\d*)?([/\\?#].*)?"
