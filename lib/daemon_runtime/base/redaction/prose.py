"""Finds the secret that a sentence hands over, or a line of words in a config file: `the password is swordfish`."""

from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction.names import (
    FACT,
    PASSWORD,
    PHRASE,
    PIN,
    POSSIBLE,
    SECRET,
    STORED,
    kind_of,
    pattern,
    words_of,
)
from daemon_runtime.base.redaction.syntax import line_before
from daemon_runtime.base.redaction.values import (
    Span,
    is_secret,
    is_strong,
    looks_like_password,
    looks_like_token,
    may_be_password,
)

_MOST_WORDS = 14
# What opens a word, the word, and what closes it.
_WORD = r"""(["'`*(]{0,2}+)([^\s"'`;&|<>\\]*?)([.,:?)"'`*]{0,4}+)(?:[ \t]++|(?=[\r\n;&|<>\\])|\Z)"""
# The secret comes straight after one of these. A `?` is a dash or an arrow from outside ASCII.
_LEADS = words_of("is was are be now still remains = - -- -> => ist es est lautet")
_CHANGES = ("set ", "chang", "updat", "rotat")
# A plain word ends its clause before one of these.
_ENDS = words_of("and for but so if then on in at please this now today ok from which - ?")
# One of these comes before whom or what a secret is for.
_OWNERS = words_of("for of in on at to from account user ticket order issue host server commit request id via see")
# `user ada`, just before the name of a password.
_AFTER_A_USER = (
    r"(?i)\b(?:user(?:name)?|login|ssid|connect|as|email):? (?!and |or )\S+,? "
    r"(?:privilege \d+ |and |with |the |\(){0,3}$"
)
_BEFORE_A_VALUE = words_of("to at from reset changed account user login")
_PROGRAMS = words_of("pass passwd secrets credentials wpa_passphrase wifi-password")
PAIR_CUES = ("login", "logon", "log in", "sign in", "cred", "user/pass", "name/pass", "account:")
# `login: ada / x` and `the creds are ada:x`.
_PAIR = (
    r"""(?i)[a-z]++(?: in|/pass\w*+)?(?: [\w-]++){0,5}?(?::| is| are| as):?\s["'`]?[\w.@+\\-]++["'`]?"""
    r"""( / |:|/| with )["'`]?([^\s"'`;&|<>/]+?)["'`]?[.,)]?(?!\S)"""
)


def in_sentence(text: str, start: int, end: int, kind: str) -> Iterator[Span]:
    """For the name from `start` to `end`."""
    before = line_before(text, start, 80)
    if span := _following(text, start, end, kind, before) or _leading(text, start, kind, before):
        yield span


def _following(text: str, start: int, end: int, kind: str, before: str) -> Span | None:
    words = text[end : end + 400].partition("\n")[0].split(None, _MOST_WORDS)[:_MOST_WORDS]
    is_chosen = kind in (PASSWORD, PHRASE)
    if (
        not is_chosen
        and kind != STORED
        and all(it[1:].islower() and it.strip(".,:").isalpha() for it in words if it[1:])
    ):
        return None
    name = text[start:end].lower()
    if words and kind_of(words[0]) == FACT and words[0].isalpha() and words[0] not in _BEFORE_A_VALUE:
        return None  # `the password policy`
    has_user = (is_chosen or kind == STORED) and " " in before and bool(pattern(_AFTER_A_USER).search(before))
    is_setting = has_user or _is_directive(name, kind, before, words)
    is_changed = any(map(f"{before}{' '.join(words[:5])}".lower().__contains__, _CHANGES))
    is_led, previous = text.startswith((":", "'s "), end), ""
    at = end + is_led + text.startswith("'s ", end)
    at += len(gap := text[at : at + 40]) - len(gap.lstrip(" \t"))
    for count in range(_MOST_WORDS):
        if not (word := pattern(_WORD).match(text, at, at + 320)) or word.end() == at:
            break
        (opening, value, closing), at = word.groups(), word.end()
        # A router's config has the kind of encryption in between.
        is_first = count == 0 or (count == 1 and previous in ("0", "5", "7", "number"))
        is_other = "(" in value or "[" in value or (":" in value and name.startswith("cred"))
        if not is_other and (is_led or previous not in _OWNERS) and is_secret(kind, value):
            following = text[at : at + 16].partition(" ")[0]
            is_last = bool(opening or closing) or following[:1] in "\r\n;&|(<\\" or following.lower() in _ENDS
            is_long = len(value) > 5 or value.isdigit()
            is_expected = (is_first and is_setting) or (is_chosen and is_led and is_last and is_long)
            if (is_expected and may_be_password(value)) or _looks_so(
                kind if name != "pass" else SECRET, value, is_led or is_first
            ):
                return word.span(2)
        if value and closing.endswith((".", "?")):
            break
        previous = value.lower()
        is_led = previous in _LEADS or closing == "?" or closing.endswith(":")
        is_led |= (previous == "to" and is_changed) or (previous == "by" and name == "identified")
    return None


def _is_directive(name: str, kind: str, before: str, words: list[str]) -> bool:
    """`requirepass x` on a line of its own, or after `config set`."""
    if kind not in (PASSWORD, PHRASE, SECRET, STORED) or name in _PROGRAMS:
        return False
    is_alone = len(words) == 1 or words[1:2] == ["#"]
    is_set = before.lower().endswith(("config set ", "configure set ", "enable ", "env ", "setx "))
    if name == "password" and words and (is_alone or words[0].endswith((".", ","))):
        is_set |= before.endswith(("with ", "with the ", "using ", "using the ", "use the ", "Use the ", "set "))
        is_set |= before[-2:-1].isdigit()  # After an address.
    return is_set or (is_alone and not before.strip()) or name.endswith("_pw")


def _looks_so(kind: str, value: str, is_next: bool) -> bool:
    """Whether its looks make a word the secret. The further it is from the name, the surer they must be."""
    if kind == PIN:
        return is_next and bool(pattern(r"(?!\d{4}-\d\d-)(?=.*\d)(?:[\d-]{3,}|[\w-]{6,})").fullmatch(value))
    if kind == POSSIBLE:
        return is_next
    if value.replace("_", "").replace(".", "").replace("-", "").isalpha():
        return (
            len(value) > 11
            and value.isalpha()
            and (looks_like_token(value) or (is_next and looks_like_password(value)))
        )
    if looks_like_token(value) or (is_next and looks_like_password(value)):
        return True
    is_mixed = len(value) >= 8 and not (value.islower() or value.isupper()) and value[0] not in "-$"
    return kind in (PASSWORD, PHRASE) and is_mixed and looks_like_password(value)


def _leading(text: str, start: int, kind: str, before: str) -> Span | None:
    """`use x as the password` and `x is your code`."""
    if kind == PASSWORD:
        for word in pattern(r"""[^\s"'`;&|,()=:]{8,}+""").finditer(text, start - len(before), start):
            if is_strong(word[0]):
                return word.span()
    if kind == POSSIBLE or (" as " not in before and " is " not in before):
        return None
    found = pattern(r"""(?<!\S)["'`]?([^\s"'`;&|]++)["'`]? (as|is) (?:the|your|my) (?:[\w-]++ ){0,3}$""").search(before)
    if not found or not is_secret(kind, value := found[1]):
        return None
    is_expected = found[2] == "as" and kind == PASSWORD and text[start + len("password") : start + 9] in ".,\n"
    if _looks_so(kind, value, True) or (is_expected and len(value) > 5 and may_be_password(value)):
        return start - len(before) + found.start(1), start - len(before) + found.end(1)
    return None


def after_users(text: str, places: Sequence[int]) -> Iterator[Span]:
    for at in places:
        line = text[at : at + 200]
        if (
            ("/" in line or ":" in line or " with " in line)
            and (found := pattern(_PAIR).match(line))
            and may_be_password(found[2])
        ):
            start = line[:4].lower()
            is_sure = (found[1] == " / " and start != "acco") or (found[1] == ":" and start == "cred")
            if is_sure or looks_like_password(found[2]):
                yield at + found.start(2), at + found.end(2)
