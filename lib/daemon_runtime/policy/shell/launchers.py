"""What a program such as `sudo`, `xargs` or `bash -c` may start. This only ever adds to what a rule catches."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from daemon_runtime.policy.shell.commands import ANYTHING, Word
from daemon_runtime.policy.shell.words import ASSIGNMENT

Words = tuple[Word, ...]
# A command as words, or a script as text.
Launched = Words | str

_SHELLS = frozenset(["sh", "bash", "zsh", "dash", "ksh", "ash", "fish", "csh", "tcsh", "source", "."])
# How many operands come before the command.
_LAUNCHERS = {
    **dict.fromkeys(
        ["sudo", "doas", "pkexec", "env", "exec", "nice", "ionice", "nohup", "time", "stdbuf", "setsid", "unbuffer",
         "strace", "ltrace", "valgrind", "busybox", "caffeinate", "fakeroot", "unshare", "nsenter", "setpriv",
         "prlimit", "systemd-run", "xvfb-run", "proxychains", "torsocks", "chronic", "npx", "bunx", "uvx", "cross-env",
         "dotenv", "watch", "entr", "xargs", "parallel", "command"], 0),
    **dict.fromkeys(["timeout", "gtimeout", "flock", "chroot", "taskset", "chrt", "ssh", "su", "runuser", "script"], 1),
}  # fmt: skip
# These hand their words to a shell, joined by spaces.
_JOINING = frozenset(["ssh", "watch", "parallel"])
_RUNNING_SUBCOMMANDS = frozenset(["run", "exec", "x", "dlx"])
_RUNNERS = frozenset(
    ["uv", "poetry", "pipenv", "pdm", "hatch", "pipx", "conda", "bundle", "npm", "pnpm", "yarn", "bun", "mise",
     "direnv"]
)  # fmt: skip
_CONTAINERS = frozenset(["docker", "podman", "kubectl"])
_FIND_ACTIONS = frozenset(["-exec", "-execdir", "-ok", "-okdir"])
_GIT_SETTING = re.compile(r"(?i)(core\.(pager|editor|sshcommand|fsmonitor)|sequence\.editor|diff\.external)=(.*)", re.S)
_GIT_SCRIPT_OPTION = re.compile(r"(?:--(?:exec|extcmd|upload-pack|receive-pack|\w+-filter)(?:=|$)|-x)(.*)", re.DOTALL)
_GIT_RUNS_SCRIPTS = frozenset(["rebase", "difftool", "filter-branch", "fetch", "pull", "push", "clone", "ls-remote"])
_GIT_ALIAS = re.compile(r"(--config-env=)?alias\.[^ =]+(?:=(.*))?", re.DOTALL | re.IGNORECASE)
_HOLDS_COMMAND = ("COMMAND", "CMD", "EDITOR", "PAGER", "VISUAL", "BROWSER", "ASKPASS", "_SSH", "_DIFF")
_LOOKUPS = ((Word.of("-v"),), (Word.of("-V"),))
_A_PATH = Word(None, "", "", expands_to="several")


def program_name(word: str) -> str:
    """Some file systems ignore case."""
    return word.rpartition("/")[2].casefold()


def launched_by(words: Words) -> Iterator[Launched]:
    if not words or words[0].value is None:
        return
    name, arguments = program_name(words[0].value), words[1:]
    if special := _SPECIAL.get(name):
        yield from special(arguments)
    if name in _SHELLS:
        yield from _by_shell(arguments)
    elif name in _LAUNCHERS and not (name == "command" and arguments[:1] in _LOOKUPS):
        if name in ("xargs", "parallel"):
            arguments = _with_input(arguments)
        yield from _by_launcher(arguments, _LAUNCHERS[name], joins=name in _JOINING)
        operands = sum(not it.unquoted.startswith("-") for it in arguments)
        if name in ("su", "sudo", "script", "chroot", "ssh") and operands <= _LAUNCHERS[name]:
            yield (ANYTHING,)  # a shell that reads its input
    elif name in _RUNNERS or name in _CONTAINERS:
        for index, word in enumerate(arguments):
            if word.value in _RUNNING_SUBCOMMANDS:
                yield from _by_launcher(arguments[index + 1 :], int(name in _CONTAINERS or name == "direnv"))
                break


def _script(word: Word) -> Launched:
    return (ANYTHING,) if word.value is None else word.value


def _by_launcher(arguments: Words, operands: int, *, joins: bool = False) -> Iterator[Launched]:
    """Which options take a value is not known, so a word after an option may be that value, or the program."""
    after_option = False
    for index, word in enumerate(arguments):
        text = word.start if word.value is None else word.value
        if word.expands_to == "anything":
            yield (ANYTHING,)
            return
        if text.startswith("-"):
            if attached := re.fullmatch(r"(?:--(?:split-string|command|call)=|-S)(.+)", word.unquoted, re.DOTALL):
                yield (ANYTHING,) if word.value is None else f"{attached[1]} $MORE"
            after_option = text != "--" and "=" not in text
        elif ASSIGNMENT.match(text):
            after_option = False
        elif operands and not after_option:
            operands -= 1
        else:
            rest = arguments[index:]
            if joins or (after_option and re.search(r"[\s;&|]", text)):
                yield (ANYTHING,) if any(it.value is None for it in rest) else " ".join(it.unquoted for it in rest)
            else:
                yield rest
            if not after_option:
                return
            after_option = False


def _by_shell(arguments: Words) -> Iterator[Launched]:
    options = ""
    for index, word in enumerate(arguments):
        if word.value is None:
            break
        if word.value.startswith(("-", "+")):
            if word.value in ("--version", "--help"):
                return
            options += "" if word.value.startswith("--") else word.value
        elif index and re.fullmatch(r"[-+]\w*[oO]|--rcfile|--init-file", arguments[index - 1].unquoted):
            continue
        elif "c" in options:
            yield word.value
            return
        elif "s" in options or word.value.startswith(("/dev/", "/proc/")):
            break
        else:
            yield arguments[index:]
            return
    # The script is computed, or comes on the standard input.
    yield (ANYTHING,)


def _with_input(arguments: Words) -> Words:
    """`xargs` adds what it reads to the end, or puts it in place of a marker."""
    marker = "{}"
    for word, following in pairwise(arguments):
        if found := re.fullmatch(r"(?:-[0rtpx]*([IJi])|--replace=)(.*)", word.unquoted):
            if found[1] in ("I", "J") and not found[2]:
                if following.value is None:
                    return (ANYTHING,)
                marker, arguments = (
                    following.value,
                    tuple(it for it in arguments if it is not word and it is not following),
                )
            else:
                marker = found[2] or marker
            break
    return (*(_A_PATH if marker in it.unquoted and it.unquoted[:1] != "-" else it for it in arguments), _A_PATH)


def _by_find(arguments: Words) -> Iterator[Launched]:
    ends = [index for index, it in enumerate(arguments) if it.value in (";", "+")]
    for index, word in enumerate(arguments):
        if word.expands_to == "anything":
            yield (ANYTHING,)
        elif ends and index < ends[-1] and (word.value in _FIND_ACTIONS or (word.value is None and not word.start)):
            end = next(it for it in ends if it > index + 1 or it == ends[-1])
            command = tuple(_A_PATH if "{}" in it.unquoted else it for it in arguments[index + 1 : end])
            # `+` ends the command only after `{}`.
            yield command if arguments[end].value == ";" else (*command, _A_PATH)


def _by_git(arguments: Words) -> Iterator[Launched]:
    values = [it.value for it in arguments]
    runs_scripts = not _GIT_RUNS_SCRIPTS.isdisjoint(values)
    for index, (word, following) in enumerate(pairwise((*arguments, Word.of("")))):
        if word.value == "foreach" or (word.value == "run" and "bisect" in values[:8]):
            yield from _by_launcher(arguments[index + 1 :], 0, joins=True)
        elif word.value == "-c" and following.value is None and "=" not in following.start and index < 8:
            yield (ANYTHING,)
        elif setting := _GIT_SETTING.fullmatch(word.unquoted):
            yield (ANYTHING,) if word.value is None else setting[3]
        elif runs_scripts and (option := _GIT_SCRIPT_OPTION.fullmatch(word.unquoted)):
            yield (ANYTHING,) if word.value is None else option[1] or _script(following)
        elif alias := _GIT_ALIAS.fullmatch(word.unquoted):
            # Whatever the alias stands for will run under another name.
            if alias[1] or word.value is None or (body := alias[2] or following.value) is None:
                yield (ANYTHING,)
            elif body:
                yield f"{body[1:]} $MORE" if body.startswith("!") else f"git {body} $MORE"


def launched_by_variables(words: Words) -> Iterator[Launched]:
    """A variable such as GIT_SSH_COMMAND holds a command."""
    for word in words:
        name, _, value = word.unquoted.partition("=")
        if name.startswith(("GIT_CONFIG_KEY", "GIT_CONFIG_PARAMETERS")):
            yield (ANYTHING,)
        elif name.endswith(_HOLDS_COMMAND):
            yield (ANYTHING,) if word.value is None else value


def _by_python(arguments: Words) -> Iterator[Launched]:
    for index, word in enumerate(arguments[:4]):
        if word.value == "-m":
            yield arguments[index + 1 :]


_SPECIAL: dict[str, Callable[[Words], Iterator[Launched]]] = {
    "env": launched_by_variables,
    "export": launched_by_variables,
    "find": _by_find,
    "git": _by_git,
    "python": _by_python,
    "python3": _by_python,
}
