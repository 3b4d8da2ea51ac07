"""Finds the secrets on the command line of a program that is not known here.

No name points them out, so it takes two signs together: how a word looks, and where it stands. A word that only looks
odd stays, since that is how ids look too.
"""

from collections.abc import Iterator
from itertools import dropwhile
from re import Match

from daemon_runtime.base.redaction.names import SECRET, pattern, words_of
from daemon_runtime.base.redaction.programs import EVERYDAY
from daemon_runtime.base.redaction.values import (
    Span,
    is_secret,
    is_strong,
    looks_like_password,
    looks_like_token,
    looks_random,
    may_be_password,
)  # fmt: skip

_MOST_WORDS = 48
_WRAPPERS = words_of("sudo doas env time nohup exec npx uvx bunx $")
_PROSE = words_of("the a an to of for and is was with in on at by that this please = == :=")
_USER_OPTIONS = words_of("-u -e --user --username --login --email --bind-dn -user -username -login /u /user /username")
_PASSWORD_OPTIONS = words_of("-p /p -w -pw")
_TOKEN_OPTIONS = words_of("-t -k -s -a")
_NAMES_A_FACT = words_of("id host server name account team group role from")
# Parts of a program's name, a subcommand or an option that say that the command takes a password, or else a token.
_TAKES_TOKEN = ("login", "logon", "signin", "auth", "token", "secret", "key", "cred", "otp", "licen", "regist", "api")
_TAKES_PASSWORD = (
    "login", "logon", "signin", "auth", "user", "pass", "pwd", "crypt", "secret", "cred", "unlock", "account", "admin",
    "connect", "wifi", "wlan", "wpa", "ssid", "psk", "network", "bind",
)  # fmt: skip
# What follows one of these is the name of something that exists.
_LOOKS_UP = words_of(
    "get list ls show info view describe delete del remove rm revoke disable status inspect logs up down"
)
_UNJOINED = str.maketrans("", "", "-_:")
_IN_A_PATH = str.maketrans("", "", "-_./,")
_ROLES = words_of("administrator administrators developer developers operator readonly superuser moderator")
_WORD = r"""(?:[^\s"']|"[^"\s]*+"|'[^'\s]*+')++"""
_PLAIN = r"[\w!#%@+^*?~$-]{6,64}"
# A commit, `node2`, a slug, or an account at a host.
_PLAIN_NAME = r"[0-9a-f]{7,40}|[a-z]+\d|[a-z\d]+(?:[-_@][a-z\d]+)+|[a-z]+@[A-Z]+"
# How a subcommand that takes a user and then a password ends, less any `-`, `_` or `:` before its last word.
_ADDS_USER = ("adduser", "createuser", "superuser", "newuser", "useradd", "usercreate", "createadmin")
_SETS_PASSWORD = r"(?:\w+:)?(?:change|set|reset|update)[-_:]?(?:\w+[-_])?pass(?:word|wd)?(?:\.\w+)?"
VERB_CUES = (
    *_ADDS_USER, "auth ", "login ",
    "-user ", "_user ", ":user ", "-add ", "_add ", ":add ", "-create ", "_create ", ":create ",
    "-admin ", "_admin ", "-pass", "_pass", ":pass", "setpass", "changepass", "updatepass",
)  # fmt: skip
# `user:password@host`, Samba's `user%password`, Oracle's `user/password@service`, and `domain/user:password`.
_WITH_USER = (
    r"[\w./\\$-]{1,128}+(?::([^\s/:;&|]+)@[\w.\[-]|%([^\s/;&|]{4,}+)\Z)|[\w$]{1,30}+/([^\s/:;&|]+)@[\w/]"
    r"|[\w.-]{1,64}+[/\\][\w.$-]{1,64}+:([^\s/:;&|]++)\Z"
)


def in_any_command(text: str, start: int, end: int) -> Iterator[Span]:
    plain = text[start : min(end, start + 4096)].split(None, _MOST_WORDS + 8)
    if not 1 < len(plain) <= _MOST_WORDS + 8 or _is_everyday(plain) or not _may_hold_one(plain):
        return
    words = list(dropwhile(lambda it: it[0] in _WRAPPERS or "=" in it[0], pattern(_WORD).finditer(text, start, end)))
    lower = [word[0].lower() for word in words]
    if not 1 < len(words) <= _MOST_WORDS or _is_prose(words[0][0], lower):
        return
    lower[0] = lower[0].rpartition("/")[2] or "/"
    if _is_everyday(lower):
        return
    command = _CommandWords(lower)
    last = command.password_operand(words[0][0])
    for index, word in enumerate(words[1:], 1):
        if index != last and lower[index - 1] not in _PASSWORD_OPTIONS and _is_ordinary(word[0]):
            continue
        span = _unquoted(word, 0)
        value = text[slice(*span)]
        if found := _joined(text, word, command.has_user) or _after_user(text, span, lower[index - 1], lower[0]):
            yield found
        elif (index == last and _is_operand_password(value)) or command.is_secret(index, value):
            yield span


def _may_hold_one(words: list[str]) -> bool:
    """Most lines are source code or prose, which this tells without a pattern."""
    if words[1] in ("=", "==", ":=", "+=") or "(" in words[0]:
        return False
    if words[0] not in _WRAPPERS and "=" not in words[0] and _is_prose(words[0], words):
        return False
    if not (_PASSWORD_OPTIONS.isdisjoint(map(str.lower, words)) and all(map(_is_ordinary, words[1:]))):
        return True
    line = " ".join(words).lower()
    return "user" in line or "admin" in line or "pass" in line or "auth" in line


def _is_ordinary(word: str) -> bool:
    return (
        len(word) < 6
        or word.startswith("--")
        or (word.islower() and word[0] != "-" and word.translate(_IN_A_PATH).isalpha())
    )


def _is_operand_password(value: str) -> bool:
    return bool(pattern(_PLAIN).fullmatch(value)) and may_be_password(value) and value.lower() not in _ROLES


def _is_everyday(words: list[str]) -> bool:
    return words[0] in EVERYDAY and "exec" not in words[1:3]  # `docker exec` goes on to another program.


def _is_prose(first: str, lower: list[str]) -> bool:
    # A short command may have one such word, as in `encryption on`.
    if len(_PROSE.intersection(lower)) <= (1 if first.islower() and len(lower) < 6 else 0):
        return False
    return " -" not in " ".join(["", *lower, ""]).replace(" - ", " ")


class _CommandWords:
    """What a command's words, in lower case, say about one another."""

    def __init__(self, words: list[str]) -> None:
        self._words = words
        self.has_user = any(it.partition("=")[0].partition(":")[0] in _USER_OPTIONS for it in words if it[0] in "-/")
        self._looks_up = not _LOOKS_UP.isdisjoint(" ".join(words[:4]).replace("_", " ").replace("-", " ").split())

    def _has_cue(self, cues: tuple[str, ...], before: int) -> bool:
        return any(map(" ".join(word for word in self._words[:before] if "/" not in word).__contains__, cues))

    def password_operand(self, program: str) -> int | None:
        """The index of the x in `add-user ada x` or `set-password ada x`."""
        words = self._words
        if words[0] == "auth" and len(words) < 4:  # Redis's own command.
            return len(words) - 1 if program == "AUTH" or _is_password(words[-1]) else None
        if "auth" in words[-3:-1] and words[0] in ("redis-cli", "valkey-cli", "hello"):
            return len(words) - 1
        if self._looks_up or not (program.islower() or "/" in program):
            return None
        for index in reversed(range(len(words) - 1)):
            name = words[index].rpartition("/")[2]
            sets_password = "pass" in name and pattern(_SETS_PASSWORD).fullmatch(name)
            if sets_password or (index and name[0:1] != "-" and name.translate(_UNJOINED).endswith(_ADDS_USER)):
                operands = [at for at in range(index + 1, len(words)) if "-" not in (words[at][0], words[at - 1][0])]
                may_be_alone = sets_password and (self.has_user or name.count("-") > 1)
                return operands[-1] if len(operands) == 2 or (may_be_alone and len(operands) == 1) else None
        return None

    def is_secret(self, index: int, value: str) -> bool:
        before = self._words[index - 1]
        if before in _PASSWORD_OPTIONS and _is_password(value, is_expected=self.has_user and before != "-w"):
            return True
        if len(value) < 6 or (value.isalpha() and value.islower()):
            return False
        if before in _USER_OPTIONS or not pattern(_PLAIN).fullmatch(value) or value[0] in "-+$":
            return False
        if is_strong(value):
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
    if word[0][0] in "-/" and (option := pattern(r"[-/][pP][:=]|-h?[pP](?=.)").match(word[0])):
        span = _unquoted(word, option.end())
        value, is_parted = text[slice(*span)], option[0][-1] in ":="
        # Not the rest of a long option such as `-pkcs12` or `-Property`.
        if (is_parted or not pattern(r"[a-z]{1,5}\d*|[a-z]+(?:[A-Z][a-z]+)+\d?").fullmatch(value)) and _is_password(
            value, is_expected=has_user and is_parted
        ):
            return span
    return None


def _after_user(text: str, span: Span, before: str, program: str) -> Span | None:
    value = text[slice(*span)]
    has_separator = ":" in value or "%" in value or "@" in value
    found = pattern(_WITH_USER).match(value) if has_separator and len(value) < 512 else None
    if found is None or found.lastindex is None or "@sha256:" in value:
        return None
    password, form = found[found.lastindex], found.lastindex
    # `owner/repo@v2`, `100%done` and `owner/image:tag` have the same forms.
    is_expected = (form == 1 and not value.startswith(("mailto:", "sip:", "npm:"))) or before in _USER_OPTIONS
    is_likely = form != 2 and _is_password(password) and not password.islower()
    is_likely |= form == 4 and (
        program.endswith(".py") or program.startswith("impacket")
    )  # As Impacket's scripts take it.
    if is_secret(SECRET, password) and (is_expected or is_likely):
        return span[0] + found.start(form), span[0] + found.end(form)
    return None


def _is_password(value: str, *, is_expected: bool = False) -> bool:
    """Where one is expected, a plain word will do."""
    if not pattern(_PLAIN).fullmatch(value) or value[0] == "-" or not is_secret(SECRET, value):
        return False
    if is_expected and not value.isdigit() and not pattern(r"[a-z]+(?:[-_][a-z]+)+").fullmatch(value):
        return may_be_password(value)
    if value.isupper() or pattern(_PLAIN_NAME).fullmatch(value):
        return False
    has_more_than_words = bool(pattern(r"[\d!#%@+^*]").search(value)) or looks_random(value)
    return has_more_than_words and (looks_like_password(value) or is_strong(value))


def _is_token(value: str, *, is_expected: bool, is_possible: bool) -> bool:
    if not (is_expected or is_possible) or not looks_like_token(value):
        return False
    return (is_expected or looks_random(value)) and not pattern(r"[a-z]{2,6}_[A-Za-z0-9]{14,27}").fullmatch(value)
