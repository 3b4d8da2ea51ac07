"""Finds the secrets that only a command's program, or its other options, point out."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from string import ascii_lowercase

from daemon_runtime.base.redaction.labels import value_at
from daemon_runtime.base.redaction.names import SECRET, pattern
from daemon_runtime.base.redaction.programs import in_any_command
from daemon_runtime.base.redaction.values import Span, is_secret, looks_like_password

# The short options that take a password.
_OPTIONS = {
    "sshpass": "p", "mongo": "p", "mongosh": "p", "mongodump": "p", "mongorestore": "p", "login": "p", "cqlsh": "p",
    "redis-cli": "a", "valkey-cli": "a", "sqlcmd": "P", "bcp": "P", "zip": "P", "unzip": "P", "ssh-keygen": "NP",
    "openssl": "kK", "security": "wp",
}  # fmt: skip
# These take it only with no space between: after a space comes the database.
_JOINED = ("mysql", "mysqldump", "mysqladmin", "mariadb", "mariadb-dump", "rar", "unrar", "7z", "7za", "7zr")
_USER_OPTIONS = ("-u", "-U", "--user", "--username", "--proxy-user", "-a")
_READS_PASSWORD = ("-stdin", "sudo -S", "--with-token", "--passphrase-fd", "passwd")
_MAY_READ_PASSWORD = ("pass", "login", "auth", "crypt", "secret", "key", "token", "argon", "kinit", "gpg", "vault")


# An option, an account, a pipe, or a word with letters and digits.
CUES = (" -", " /", "@", "|", *(f"{it}0" for it in ascii_lowercase + "!#%+^"))


def in_commands(text: str, places: Sequence[int]) -> Iterator[Span]:
    if " " not in text:
        return
    if "|" in text and ("echo " in text or "printf " in text):
        yield from _piped(text)
    for start, end in _lines_at(text, places):
        programs = {word.rpartition("/")[2].lstrip("\"'(") for word in text[start:end].split()}
        is_known = not (programs.isdisjoint(_OPTIONS) and programs.isdisjoint((*_JOINED, *_USER_OPTIONS, "htpasswd")))
        for command in pattern(r"(?:[^;&|\n]++|(?<=\\)\n|(?<=\S)[;&|](?=\S))++").finditer(text, start, end):
            if is_known:
                yield from _options(text, *command.span())
            yield from in_any_command(text, *command.span())


def _lines_at(text: str, places: Sequence[int]) -> Iterator[Span]:
    """Each line that has one of the places in it. A backslash at its end joins it to the next."""
    joined, end = text.replace("\\\n", "  "), 0
    for at in places:
        if at >= end:
            start, end = joined.rfind("\n", 0, at) + 1, joined.find("\n", at) + 1 or len(text)
            yield start, end


def _options(text: str, start: int, end: int) -> Iterator[Span]:
    words = list(pattern(r"\S+").finditer(text, start, end))
    has_user = any(word[0] in _USER_OPTIONS[:4] for word in words)
    letters, joined = "", False
    for word, following in zip_longest(words, words[1:]):
        option, after = word[0], following.start() if following else end
        program = option.rpartition("/")[2].lstrip("\"'(")
        if option[0] != "-":
            if program == "htpasswd" and len(words) > 3 and words[1][0][0] == "-" and "b" in words[1][0]:
                yield from _value(text, words[-1].start())
            # The options after `sshpass -p x ssh` are another program's.
            letters = "" if program in ("ssh", "scp", "rsync") else _OPTIONS.get(program, letters)
            joined = joined or program in _JOINED
        elif option in _USER_OPTIONS and (span := _after_user(text, after)):
            yield span
        elif len(option) == 2 and option[1] in letters:
            yield from _value(text, after)
        elif len(option) > 2 and option[1] == "p" and (joined or ("p" in letters and not option[2:].isalpha())):
            yield from _value(text, word.start() + 2)
        elif has_user and option in ("-p", "-P"):
            yield from (span for span in _value(text, after) if looks_like_password(text[slice(*span)]))


def _value(text: str, at: int) -> Iterator[Span]:
    if (found := value_at(text, at)) and text[at] != "-" and is_secret(SECRET, text[slice(*found[0])]):
        yield found[0]


def _after_user(text: str, at: int) -> Span | None:
    """The second half of `user:password`, which `1000:1000` and `www-data:www-data` are not."""
    if not (found := value_at(text, at)):
        return None
    start, end = found[0]
    user, _, password = text[start:end].partition(":")
    is_owner = password == user or (user.isdigit() and password.isdigit())
    is_web = any(map(text[max(at - 512, 0) : at].__contains__, ("curl", "http", "xh ")))
    if (
        is_owner
        or user.startswith("+")
        or password.startswith("/")
        or "::" in text[start:end]
        or not is_secret(SECRET, password)
    ):
        return None
    return (end - len(password), end) if is_web or looks_like_password(password) else None


def _piped(text: str) -> Iterator[Span]:
    for echo in pattern(r"\b(?:echo|printf) (?:-n |'%s' )?").finditer(text):
        for start, end in _value(text, echo.end()):
            reader = pattern(r"""["']? ?\|[^;&|\n]{1,200}""").match(text, end)
            if not reader or "git " in reader[0]:
                continue
            may_read_one = any(map(reader[0].__contains__, _MAY_READ_PASSWORD)) and "grep" not in reader[0]
            if any(map(reader[0].__contains__, _READS_PASSWORD)) or (
                may_read_one and looks_like_password(text[start:end])
            ):
                yield start, end
