"""Finds the secrets on the command line of a program that is not known here.

No name points them out, so it takes two signs together: how a word looks, and where it stands. A word that only looks
odd stays, since that is how ids look too.
"""

from collections.abc import Iterator
from itertools import dropwhile
from re import Match

from daemon_runtime.base.redaction.names import SECRET, pattern, words_of
from daemon_runtime.base.redaction.values import Span, is_address, is_secret, looks_like_password, looks_random

_MOST_WORDS = 48
_WRAPPERS = words_of("sudo doas env time nohup exec npx uvx bunx $")
# Their short options and operands are never secrets, or commands.py knows those that are.
_EVERYDAY = words_of(
    "git gh hg svn ls cd cp mv rm ln mkdir rmdir touch cat head tail less grep rg sed awk find diff patch sort tar echo"
    " printf chmod chown install kill ps top lsof ssh scp rsync curl wget make cargo go npm pnpm yarn pip pytest tsc"
    " gcc java mvn docker podman kubectl helm terraform tmux screen systemctl journalctl psql pg_dump pg_restore mysql"
    " mysqldump mariadb useradd usermod userdel adduser deluser gpasswd passwd su id date import from return"
)
_PROSE = words_of("the a an to of for and is was with in on at by that this please = == :=")
_USER_OPTIONS = words_of("-u -e --user --username --login --email -user -username -login /u /user /username")
_PASSWORD_OPTIONS = words_of("-p /p -w")
_TOKEN_OPTIONS = words_of("-t -k -s -a")
_NAMES_A_FACT = words_of("id host server name account team group role from")
# Parts of a program's name, a subcommand or an option that say that the command takes a password, or else a token.
_TAKES_TOKEN = ("login", "logon", "signin", "auth", "token", "secret", "key", "cred", "otp", "licen", "regist", "api")
_TAKES_PASSWORD = (
    "login", "logon", "signin", "auth", "user", "pass", "pwd", "crypt", "secret", "cred", "unlock", "account", "admin",
    "connect", "wifi", "wlan", "wpa", "ssid", "psk", "network", "bind",
)  # fmt: skip
# What follows one of these is the name of something that exists.
_LOOKS_UP = words_of("get list ls show info view describe delete del remove rm revoke disable status inspect logs")
_WORD = r"""(?:[^\s"']|"[^"\s]*+"|'[^'\s]*+')++"""
_PLAIN = r"[\w!#%@+^*?~$-]{6,64}"
# A commit, `node2`, a slug, or an account at a host.
_PLAIN_NAME = r"[0-9a-f]{7,40}|[a-z]+\d|[a-z\d]+(?:[-_@][a-z\d]+)+|[a-z]+@[A-Z]+"
# `React@18`, `Issue#77`, an account at a host, or a part of a URL.
_NAME_WITH_SIGN = r"[\w-]+(?:[@#^~*]|\+\+?)[a-z]*[\d.-]+|[a-z_][\w-]*@[a-z][a-z\d-]*|.*%[\dA-F]{2}.*"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# `user:password@host`, Samba's `user%password`, Oracle's `user/password@service`, and `domain/user:password`.
_WITH_USER = r"[\w./\\$-]{1,128}+(?::([^\s/:]+)@[\w.\[-]|%([^\s/]{4,}+)\Z)|[\w$]{1,30}+/([^\s/:]+)@[\w/]"
_WITH_USER += r"|[\w.-]{1,64}+[/\\][\w.$-]{1,64}+:([^\s/:]++)\Z"


def in_any_command(text: str, start: int, end: int) -> Iterator[Span]:
    first = text[start : min(start + 64, end)].split()[:3]
    if not first or _is_everyday(first):
        return
    words = list(dropwhile(lambda it: it[0] in _WRAPPERS or "=" in it[0], pattern(_WORD).finditer(text, start, end)))
    lower = [word[0].lower() for word in words]
    if not 1 < len(words) <= _MOST_WORDS or _is_prose(words[0][0], lower):
        return
    lower[0] = lower[0].rpartition("/")[2]
    if _is_everyday(lower):
        return
    command = _CommandWords(lower)
    for index, word in enumerate(words[1:], 1):
        span = _unquoted(word, 0)
        if found := _joined(text, word, command.has_user) or _after_user(text, span, lower[index - 1]):
            yield found
        elif command.is_secret(index, text[slice(*span)]):
            yield span


def _is_everyday(words: list[str]) -> bool:
    return words[0] in _EVERYDAY and "exec" not in words[1:3]  # `docker exec` goes on to another program.


def _is_prose(first: str, lower: list[str]) -> bool:
    if any(word[0] == "-" and len(word) > 1 for word in lower):
        return False
    # A short command may have one such word, as in `encryption on`.
    return len(_PROSE.intersection(lower)) > (1 if first.islower() and len(lower) < 6 else 0)


class _CommandWords:
    """What a command's words, in lower case, say about one another."""

    def __init__(self, words: list[str]) -> None:
        self._words = words
        self.has_user = any(word.partition("=")[0].partition(":")[0] in _USER_OPTIONS for word in words)
        self._looks_up = not _LOOKS_UP.isdisjoint(" ".join(words[:4]).replace("_", " ").replace("-", " ").split())

    def _has_cue(self, cues: tuple[str, ...], before: int) -> bool:
        return any(map(" ".join(word for word in self._words[:before] if "/" not in word).__contains__, cues))

    def is_secret(self, index: int, value: str) -> bool:
        before = self._words[index - 1]
        if before in _PASSWORD_OPTIONS and _is_password(value, is_expected=self.has_user and before != "-w"):
            return True
        if value.isalpha() and value.islower():
            return False
        if before in _USER_OPTIONS or not pattern(_PLAIN).fullmatch(value) or value[0] in "-+$":
            return False
        if _is_strong(value):
            return True
        # A long option names its value, and labels.py has judged that name.
        if self._looks_up or before.startswith("--") or before in _NAMES_A_FACT:
            return False
        if _is_token(value, is_expected=self._has_cue(_TAKES_TOKEN, index), is_possible=before in _TOKEN_OPTIONS):
            return True
        if not _is_password(value):
            return False
        if value.islower():
            # So may a user's name look, but that comes straight after `add-user`.
            return index == len(self._words) - 1 and self._has_cue(_TAKES_PASSWORD, index - 1)
        return self._has_cue(_TAKES_PASSWORD, index) or (self.has_user and before[0] == "-")


def _unquoted(word: Match[str], skipped: int) -> Span:
    start, end = word.start() + skipped, word.end()
    is_quoted = end - start > 1 and word.string[start] in "\"'" and word.string[start] == word.string[end - 1]
    return (start + 1, end - 1) if is_quoted else (start, end)


def _joined(text: str, word: Match[str], has_user: bool) -> Span | None:
    """`-pHunter22`, `-p=Hunter22` and `/p:Hunter22`."""
    if option := pattern(r"[-/][pP][:=]|-h?[pP](?=.)").match(word[0]):
        span = _unquoted(word, option.end())
        value, is_parted = text[slice(*span)], option[0][-1] in ":="
        # Not the rest of a long option such as `-pkcs12` or `-Property`.
        if (is_parted or not pattern(r"[a-z]{1,5}\d*|[a-z]+(?:[A-Z][a-z]+)+\d?").fullmatch(value)) and _is_password(
            value, is_expected=has_user and is_parted
        ):
            return span
    return None


def _after_user(text: str, span: Span, before: str) -> Span | None:
    value = text[slice(*span)]
    found = pattern(_WITH_USER).match(value) if len(value) < 512 else None
    if found is None or found.lastindex is None or "@sha256:" in value:
        return None
    password, form = found[found.lastindex], found.lastindex
    # `owner/repo@v2`, `100%done` and `owner/image:tag` have the same forms.
    is_expected = (form == 1 and not value.startswith(("mailto:", "sip:", "npm:"))) or before in _USER_OPTIONS
    is_likely = form != 2 and _is_password(password) and not password.islower()
    if is_secret(SECRET, password) and (is_expected or is_likely):
        return span[0] + found.start(form), span[0] + found.end(form)
    return None


def _is_password(value: str, *, is_expected: bool = False) -> bool:
    """Where one is expected, a plain word will do."""
    if not pattern(_PLAIN).fullmatch(value) or value[0] == "-" or not is_secret(SECRET, value):
        return False
    if is_expected and value.isalpha():
        return True
    if value.isupper() or pattern(_PLAIN_NAME).fullmatch(value):
        return False
    has_more_than_words = bool(pattern(r"[\d!#%@+^*]").search(value)) or looks_random(value)
    return has_more_than_words and (looks_like_password(value) or _is_strong(value))


def _is_strong(value: str) -> bool:
    """Both cases, a digit and a sign, as rules for passwords demand and as no name or id has them."""
    is_name = pattern(_NAME_WITH_SIGN).fullmatch(value)
    return len(value) > 7 and not is_name and bool(pattern(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d).+[!#%@+^]").match(value))


def _is_token(value: str, *, is_expected: bool, is_possible: bool) -> bool:
    if len(value) < 16 or not (is_expected or is_possible) or is_address(value):
        return False
    if pattern(_UUID).fullmatch(value):
        return is_expected
    return looks_random(value) and not pattern(r"[a-z]{2,6}_[A-Za-z0-9]{14,27}").fullmatch(value)
