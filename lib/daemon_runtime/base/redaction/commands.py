"""Finds the secrets on a command line that no name points out."""

from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction.names import (
    FACT,
    LOWER,
    SECRET,
    SENSITIVE,
    holds_a_secret,
    kind_of,
    pattern,
    words_of,
)
from daemon_runtime.base.redaction.programs import JOINED, OPERANDS, OPTIONS, ORACLE, WITH_USER
from daemon_runtime.base.redaction.syntax import value_at
from daemon_runtime.base.redaction.unknown_programs import VERB_CUES, in_any_command
from daemon_runtime.base.redaction.values import Span, is_secret, looks_like_password, looks_like_token, may_be_password

_STORES = (
    "secret set", "secrets set", "secret put", "secret create", "secrets create", "secret add", "secrets add",
    "kv put", "kv patch", "create secret", "put-parameter", "put-secret", "set-secret",
)  # fmt: skip
# An option, an account, a pipe, a word with letters and digits, or words that a secret follows.
CUES = (
    " -", " /", "@", "|", "<<<", "echo ", "printf ", "acl setuser",
    *(f"{it}0" for it in LOWER + "!#%+^_"), *(f"{it}-0" for it in LOWER),
    *(f"{it} " for it in (*ORACLE - {"exp", "imp"}, *OPERANDS)), *_STORES, *VERB_CUES,
)  # fmt: skip
_COMMAND = r"(?:[^;&|\n]++|(?<=\\)\n|(?<=\S)[;&|](?=\S))++"
_WORD = r"""(?:[^\s"']++|"[^"\s]*+"|'[^'\s]*+'|["'])++"""
_USER_OPTIONS = words_of("-u -U --user --username --proxy-user")
_VALUE_OPTIONS = words_of("--value --body -b --data --plaintext --text -value")
_WITH_OPTIONS = frozenset(it.lower() for it in (*OPTIONS, *JOINED, *WITH_USER, *ORACLE, *_USER_OPTIONS, "-a"))
_WITH_OPERANDS = frozenset(it.split()[-1] for it in (*OPERANDS, "setuser"))
_APART = str.maketrans("\"'(`/=\\", "       ")
_READS_PASSWORD = (
    "-stdin", "sudo -S", "sudo -kS", "--with-token", "--passphrase-fd", "passwd", "cryptsetup", "kinit", "argon2",
    "secret-tool store", *_STORES,
)  # fmt: skip
_MAY_READ_PASSWORD = ("pass", "login", "auth", "crypt", "secret", "key", "token", "gpg", "vault", "su ")


def in_commands(text: str, places: Sequence[int]) -> Iterator[Span]:
    if " " not in text:
        return
    for start, end in _lines_at(text, places):
        line = text[start:end]
        if "<<<" in line or "echo " in line or "printf " in line or "yes " in line:
            yield from _on_input(text, start, end)
        lower = line.lower()
        names = set(parts := lower.translate(_APART).replace(".exe", "").split())
        readers = []
        if ("-" in line or "/" in line) and not names.isdisjoint(_WITH_OPTIONS):
            readers.append(_options)
        if not names.isdisjoint(_WITH_OPERANDS) and (
            "setuser" in names or any(map(" ".join(parts).__contains__, OPERANDS))
        ):
            readers.append(_operands)
        if ("secret" in lower or "put" in lower or "patch" in lower) and any(map(lower.__contains__, _STORES)):
            readers.append(_stored)
        for span in _commands_in(text, start, line):
            if readers:
                words = [it.span() for it in pattern(_WORD).finditer(text, *span) if it[0] != "\\"]
                yield from (found for reader in readers for found in reader(text, words))
            yield from in_any_command(text, *span)


def _commands_in(text: str, start: int, line: str) -> list[Span]:
    if ";" in line or "&" in line or "|" in line:
        return [it.span() for it in pattern(_COMMAND).finditer(text, start, start + len(line))]
    return [(start, start + len(line))]


def _lines_at(text: str, places: Sequence[int]) -> Iterator[Span]:
    """Each line that has one of the places in it. A backslash at its end joins it to the next."""
    joined, end = text.replace("\\\n", "  ") if "\\" in text else text, 0
    for at in places:
        if at >= end:
            start, end = joined.rfind("\n", 0, at) + 1, joined.find("\n", at) + 1 or len(text)
            yield start, end


def _program(word: str) -> str:
    return word.translate(_APART).rstrip().rpartition(" ")[2].removesuffix(".exe")


def _options(text: str, spans: list[Span]) -> Iterator[Span]:
    words = [text[start:end] for start, end in spans]
    has_user = not _USER_OPTIONS.isdisjoint(words)
    options: frozenset[str] = frozenset()
    joined = between = ""
    for index, word in enumerate(words):
        start = spans[index][0]
        after = spans[index + 1][0] if index + 1 < len(spans) else None
        if word in options and after:
            yield from _value(text, after)
        elif word[0] != "-":
            program = _program(word)
            # The options after `sshpass -p x ssh` are another program's.
            options = frozenset() if program in ("ssh", "scp", "rsync") else OPTIONS.get(program, options)
            joined, between = JOINED.get(program, joined), WITH_USER.get(program, between)
            if program in ORACLE and (
                login := pattern(r""" (?:-\w+ )?["']?\w+/([^\s@/"';&|]++)""").match(text, spans[index][1])
            ):
                yield from (it for it in [login.span(1)] if is_secret(SECRET, login[1]))
        elif (at := _user_at(word, start, after, between)) and (span := _after_user(text, at, between)):
            yield span
        elif len(word) > 2 and (word[:2] == joined or (word[:2] in options and not word[2:].isalpha())):
            yield from _value(text, start + 2)
        elif has_user and after and word in ("-p", "-P"):
            yield from (span for span in _value(text, after) if looks_like_password(text[slice(*span)]))


def _user_at(word: str, start: int, after: int | None, between: str) -> int | None:
    """Where the value of an option for a user begins."""
    if word in _USER_OPTIONS or word == "-a" or (between and pattern(r"-[a-zA-Z]{1,4}u|-[Cn]|--auth").fullmatch(word)):
        return after
    option = between and pattern(r"--user(?:name)?=|-[uU]").match(word)
    return start + option.end() if option else None


def _value(text: str, at: int) -> Iterator[Span]:
    if (found := value_at(text, at)) and text[at] != "-" and is_secret(SECRET, text[slice(*found[0])]):
        yield found[0]


def _after_user(text: str, at: int, between: str) -> Span | None:
    """The second half of `user:password`, which `1000:1000` and `www-data:www-data` are not."""
    if not (found := value_at(text, at)):
        return None
    start, end = found[0]
    user, separator, password = text[start:end].partition(between or ":")
    if separator and len(password) < 2 and looks_like_token(user):
        return start, start + len(user)
    is_owner = (password == user and not between) or (user.isdigit() and password.isdigit())
    if is_owner or user.startswith("+") or password.startswith(("/", ":")) or "::" in password or " " in user:
        return None
    is_found = is_secret(SECRET, password) and (between or looks_like_password(password))
    return (end - len(password), end) if is_found else None


def _operands(text: str, spans: list[Span]) -> Iterator[Span]:
    words = [text[start:end].lower() for start, end in spans]
    previous = ""
    for index, word in enumerate(words):
        name = _program(word)
        place, previous = OPERANDS.get(f"{previous} {name}") or OPERANDS.get(name), name
        if name == "setuser":
            yield from (it for at, _ in spans[index : index + 32] if text[at] == ">" for it in _value(text, at + 1))
        if not place:
            continue
        rest = spans[index + 1 : index + 12]
        if name.endswith("passwd") and place == 3:
            # With -b the password comes last. With -n there is no file.
            flags = "".join(word for word in words[index + 1 : index + 12] if word[0] == "-")
            place = 0 if "b" not in flags else 2 if "n" in flags else 3
        operands = [
            start
            for start, end in rest
            if text[start] not in "-<>" and not pattern(r"/\w+(?::.*)?|\d>.*").fullmatch(text[start:end])
        ]
        if name == "use" and operands and text[operands[0]] == "\\":
            place = 2  # With no drive's letter.
        if 0 < place <= len(operands):
            yield from (
                it
                for it in _value(text, operands[place - 1])
                if " " in text[slice(*it)] or may_be_password(text[slice(*it)])
            )


def _stored(text: str, spans: list[Span]) -> Iterator[Span]:
    """The values that a command puts in a store of secrets, whatever their names."""
    words = [text[start:end] for start, end in spans]
    line = " ".join(words).lower()
    if not (store := next((it for it in _STORES if it in line), None)):
        return
    if store == "put-parameter" and "securestring" not in line and not any(kind_of(it) in SENSITIVE for it in words):
        return
    first = line.count(" ", 0, line.index(store) + len(store)) + 1
    for index in range(first, len(words)):
        word, start = words[index], spans[index][0]
        pair = pattern(r"""(?:--from-literal=)?["']?([A-Za-z][\w.-]*)=|(--value|--body)=""").match(word)
        before = words[index - 1]
        is_second_operand = index == first + 1 and "-" not in (word[0], before[0]) and not pair
        if before in _VALUE_OPTIONS or (is_second_operand and store.endswith("set")):
            yield from _value(text, start)
        elif pair and not word.startswith("@", pair.end()):
            is_entry = before[0] != "-" or "literal" in before + word
            if pair[2] or (is_entry and kind_of(pair[1]) != FACT):
                yield from _value(text, start + pair.end())


def _on_input(text: str, start: int, end: int) -> Iterator[Span]:
    """`echo x | sudo -S` and `sudo -S <<< x`."""
    for source in pattern(r"\b(?:echo|printf|yes) (?:-[ne]{1,2} |[\"']%s(?:\\n)?[\"'] )?|<<< ?").finditer(
        text, start, end
    ):
        for first, last in _value(text, source.end()):
            if source[0][0] == "<":
                reader = pattern(r"[;&|]").split(text[max(source.start() - 200, start) : source.start()])[-1]
            else:
                reader = (
                    piped[0]
                    if (piped := pattern(r"""["']?(?:; echo \S++)?\)? ?\|[^;&|\n]{1,200}""").match(text, last))
                    else ""
                )
                file = pattern(r"""["']? ?> ?([\w./~-]{1,200}+)""").match(text, last)
                if file and " " not in text[first:last] and holds_a_secret(file[1]):
                    yield first, last
            if "git " in reader or "grep" in reader or "/etc/passwd" in reader:
                continue
            value = text[first:last]
            if any(map(reader.__contains__, _READS_PASSWORD)) or (
                any(map(reader.__contains__, _MAY_READ_PASSWORD)) and looks_like_password(value)
            ):
                user = value.find(":") + 1 if "chpasswd" in reader else 0
                yield from _lines(text, first + user, last)


def _lines(text: str, start: int, end: int) -> Iterator[Span]:
    """A password is often given twice, with an escaped line break between."""
    for line in text[start:end].split("\\n"):
        if line:
            yield start, start + len(line)
        start += len(line) + 2
