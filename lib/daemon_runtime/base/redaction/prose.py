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
# The secret comes straight after one of these. So it does after a `?`, which stands for a dash or an arrow.
_LEADS = words_of("is was are be now still remains = - -- -> => ist es est lautet")
_CHANGES = ("set ", "chang", "updat", "rotat")
# After one of these, `to` leads to a person.
_HANDS_ON = ("sen", "gave", "give", "mail", "email", "shar", "hand", "forward")
# A plain word ends its clause before one of these.
_ENDS = words_of(":) and for but so if then on in at please this now today ok from which - ?")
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
    name, is_chosen = text[start:end].lower(), kind in (PASSWORD, PHRASE)
    words = text[end : end + 400].partition("\n")[0].split(None, _MOST_WORDS)[:_MOST_WORDS]
    if not words or (words[0].isalpha() and kind_of(words[0]) == FACT and words[0] not in _BEFORE_A_VALUE):
        return None  # `the password policy`
    is_setting = _is_directive(name, kind, before, words)
    if (is_chosen or kind == STORED) and not is_setting:
        is_setting = " " in before and bool(pattern(_AFTER_A_USER).search(before))
    if not (is_chosen or is_setting) and all(it[1:].islower() and it.strip(".,").isalpha() for it in words if it[1:]):
        return None
    is_changed = any(map(f"{before}{' '.join(words[:5])}".lower().__contains__, _CHANGES))
    # What is revoked is named by its id.
    is_revoked = not is_chosen and any(map(f"{before.lower()} {words[0]}".__contains__, ("revok", "delet", "disabl")))
    is_led, previous = text.startswith((":", "'s "), end), ""
    at = end + is_led + text.startswith("'s ", end)
    at += len(gap := text[at : at + 40]) - len(gap.lstrip(" \t"))
    for count in range(_MOST_WORDS):
        if not (word := pattern(_WORD).match(text, at, at + 320)) or word.end() == at:
            break
        (opening, value, closing), at = word.groups(), word.end()
        # A router's config has the kind of encryption in between.
        is_first = count == 0 or (count == 1 and previous in ("0", "5", "7", "number"))
        is_about = not is_led and (is_revoked or previous in _OWNERS or (count > 1 and kind_of(previous) == FACT))
        is_syntax = value[:1] == "-" or "(" in value or "[" in value or (":" in value and name.startswith("cred"))
        if not (is_about or is_syntax) and is_secret(kind, value):
            is_led_to = is_chosen and is_led and (len(value) > 5 or value.isdigit())
            is_expected = (is_first and is_setting) or (is_led_to and (opening or closing or _ends_clause(text, at)))
            # `pass` is a verb too.
            looks_so = _looks_so(kind if name != "pass" or is_led else SECRET, value, is_led or is_first)
            if looks_so or (is_expected and may_be_password(value)):
                return word.span(2)
        if value and closing.endswith((".", "?")):
            break
        previous = value.lower()
        is_changed &= not previous.startswith(_HANDS_ON)
        is_led = previous in _LEADS or closing == "?" or closing.endswith(":")
        is_led |= (previous in ("to", "as") and is_changed) or (previous == "by" and name == "identified")
        if closing.endswith(":") and (below := pattern(r"\r?\n\s{0,8}+(?=\S++\r?(?:\n|$))").match(text, at)):
            at, is_chosen = below.end(), False  # A plain word there may be a command.
    return None


def _ends_clause(text: str, at: int) -> bool:
    following = text[at : at + 16].partition(" ")[0]
    return following[:1] in "\r\n;&|(<\\" or following.lower() in _ENDS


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
    if kind == STORED:
        return looks_like_token(value) or (
            is_next and (is_strong(value) or not value.istitle()) and looks_like_password(value)
        )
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
