"""Finds the secrets that a name points out: in flags, headers, variables, source code, config files and prose."""

from collections.abc import Iterator, Sequence
from re import Match
from string import ascii_letters, digits

from daemon_runtime.base.redaction.names import FACT, PHRASE, PIN, SECRET, kind_of, pattern, words_of
from daemon_runtime.base.redaction.values import Span, is_secret, looks_like_password, words_at

_NAME_CHARACTERS = ascii_letters + digits + "_-"
CALL_CUES = ('("', "('")
_QUOTE = r"""\\{0,3}["']"""
_GAP = r"[ \t]{0,40}+"
# From the end of a name to the start of its value.
_LINK = (
    rf"(?P<pair>(?:{_QUOTE})?[\s,]{{1,40}}+(?:{_QUOTE})?\w{{0,12}}[Vv]alue(?:{_QUOTE})? ?[:=] ?)"
    r"|(?P<block>: [|>][-+]?\r?\n {1,40}+(?=\S++\r?(?:\n|$)))"
    rf"|(?P<assignment>(?:{_QUOTE}\]?|\*\*)?(?:: ?[&A-Za-z]{{3,9}}(?= = ))?"
    rf"{_GAP}(?:=>|[:?=]?==?|:(?!:)\*{{0,2}}){_GAP})"
    rf"|(?P<call>\((?={_QUOTE}))|(?P<next>{_QUOTE}, ?(?={_QUOTE}))"
    r"|(?P<element>>(?=[^<\s]{1,512}+</))"
    rf"|(?P<space>(?: (?:is|was|to|(?i:by)))?:?[ \t]{_GAP})"
)
_QUOTED = rf"[bNr@]?(?P<quote>'{{3}}|\"{{3}}|{_QUOTE})(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n])){{0,4096}}+)(?P=quote)"
# It ends where a shell's word, a query's field or an escaped line does.
_BARE = r"""(?:[^\s"'`;&|<>\\,$]|\$(?!\()|,(?![\w-]{1,40}=)){1,4096}+"""
_CODE = (
    r"[-{\[(]|\$\{|[A-Za-z_][\w.]*+(?:\[[\"']|\[$|\()"
    r"|(?:self|this|args|os|env|process|config|settings|var|req|request|params|user)\.[A-Za-z_.]+$"
)
_SCHEMES = words_of("bearer basic token bot apikey ssws negotiate")
_LEADS_TO_VALUE = _SCHEMES | words_of("is was to by value")
_NOT_VALUES = words_of(
    "true false null none nil undefined yes no str string int bytes bool any optional required await new not the a an"
    " is was please missing invalid expired incorrect unknown expected bearer"
)


def value_at(text: str, start: int) -> tuple[Span, bool] | None:
    """The word or the quoted string at `start`, and whether it is quoted. It never takes in another command."""
    opening = text[start : start + 5]
    if ('"' in opening or "'" in opening) and (quoted := pattern(_QUOTED).match(text, start)):
        value = quoted["value"]
        # `grep "password:" a && rm "b"` has a quote there too, but it is a closing one.
        if value[:1] in " ;&|)" and text.count(quoted["quote"], max(start - 512, 0), start) % 2:
            return None
        runs = "$(" in value or value.count("`") > 1
        if not runs and not (pattern(r"[;&|]").search(value) and pattern(r"""[\s"']""").search(value)):
            return quoted.span("value"), True
        start = quoted.start("value")
    elif opening.startswith(("'", '"')) and opening[1:2].isalnum():
        start += 1  # The closing quote is cut off, or on another line.
    bare = pattern(_BARE).match(text, start)
    return ((start, start + len(bare[0].removesuffix("):").rstrip(",)]}"))), False) if bare else None


def labelled(text: str, places: Sequence[int]) -> Iterator[Span]:
    reached = 0
    for start, end in words_at(text, places, _NAME_CHARACTERS):
        name = text[start:end]
        if end <= reached or (kind := _kind_at(text, start, name)) in ("", FACT):
            continue
        link = None if name[0] != "-" and _reads_on(text[end : end + 14]) else pattern(_LINK).match(text, end)
        spans = list(_linked(text, text[max(start - 5, 0) : start], name.lower(), kind, link)) if link else []
        if not spans and kind in (SECRET, PHRASE) and "pass" in name.lower() and text[end : end + 1] != ".":
            spans = list(_nearby(text, end))
        reached = spans[-1][1] if spans else reached
        yield from spans


def _reads_on(after: str) -> bool:
    """Whether plain words follow a name, as in `the auth code path`. That spares compiling the largest pattern."""
    space, word, _ = [*after.split(" ", 2), "", ""][:3]
    return not space and len(word) < 12 and word.isalpha() and word.islower() and word not in _LEADS_TO_VALUE


def _kind_at(text: str, start: int, name: str) -> str:
    if name.lower() == "identified":  # SQL's word for it.
        return SECRET
    # Prose and properties part the words of one name: `API key`, `api.key`.
    before = text[max(start - 16, 0) : start].replace(".", " ")
    if name.isalpha() and before.endswith(" ") and (word := before[:-1].rpartition(" ")[2]).isalpha():
        joined = kind_of(f"{word}_{name}")
        if joined in (SECRET, PHRASE) and not kind_of(word):
            return joined
    return kind_of(name)


def _linked(text: str, before: str, name: str, kind: str, link: Match[str]) -> Iterator[Span]:
    form, at = link.lastgroup, link.end()
    if link[0][0] == "=" and link[0].rstrip() == "=" != link[0]:
        return  # In `PASSWORD= rm x` the variable is empty.
    if form == "next" and name[0] != "-" and not before.rstrip("\\\"'").endswith(("(", "[")):
        return  # One name in a list of names.
    if name.endswith("cookie") and (cookies := list(_cookies(text, at))):
        yield from cookies
    elif kind == PHRASE and link[0].endswith((": ", " = ")) and (words := _words_at(text, at)):
        yield words.span()
    elif found := _after_scheme(text, at):
        (start, end), quoted = found
        value = text[start:end]
        if not quoted and (value.lower() in _NOT_VALUES or _is_code(value, name, link[0])):
            return
        # `password reset`, `secrets:list`, `get_token("github")` and `sudo -p password: rm -r x` assign nothing.
        is_doubtful = (
            (form == "space" and name[0] != "-" and (name == "secret" or not quoted))
            or (form == "next" and kind != SECRET and name[0] != "-")
            or (form == "call" and not name.startswith(("set", "with")))
            or link[0] == ":"
            or before.endswith(":")
            or (link[0] == ": " and text.startswith((" -", " /"), end))
        )
        if is_doubtful and not quoted:
            value = value.rstrip(".")
        is_number = value.isdigit() and len(value) > 2 and (kind == PIN or name.endswith(("code", "otp", "cvv", "cvc")))
        if is_secret(kind, value) and (not is_doubtful or is_number or looks_like_password(value)):
            yield start, start + len(value)


def _is_code(value: str, name: str, link: str) -> bool:
    """Whether a word without quotes is an expression, as in `self.password = password` or `token == self.eof`."""
    if link == " == " or (link == " = " and value.lower() == name.strip("_")):
        return True
    return bool(
        pattern(_CODE).match(value) or (link == " = " and pattern(r"[A-Za-z]*+[_.][A-Za-z_.]++").fullmatch(value))
    )


def _words_at(text: str, at: int) -> Match[str] | None:
    return pattern(r"[a-z]+(?: [a-z]+){2,23}\b").match(text, at)


def _after_scheme(text: str, at: int) -> tuple[Span, bool] | None:
    """As `value_at`, but of `Bearer x` only the x."""
    if found := value_at(text, at):
        start, end = found[0]
        scheme = text[start:end].partition(" ")[0]
        if scheme.lower() in _SCHEMES and text.startswith(" ", start + len(scheme)):
            return value_at(text, start + len(scheme) + 1)
    return found


def _cookies(text: str, at: int) -> Iterator[Span]:
    at += text.startswith(("'", '"'), at)
    while cookie := pattern(r"""([\w.-]{1,64}+)=([^\s;"'`$&|\\]{1,4096}+)(?:; ?)?""").match(text, at):
        if cookie[1].lower() not in ("path", "domain", "expires", "max-age", "samesite"):
            yield cookie.span(2)
        at = cookie.end()


def _nearby(text: str, at: int) -> Iterator[Span]:
    """For syntax that is not known here: a password among the few words after a name for one."""
    rest = pattern(r"[^;&|\n`]{0,100}").match(text, at)
    words = list(pattern(r"""[^\s"'\\,(){}<>\[\]=]+""").finditer(text, *rest.span())) if rest else []
    for word in words[:6]:
        value = word[0].rstrip(".")
        is_mixed = not (value.islower() or value.isupper() or value.replace("_", "").replace(".", "").isalpha())
        if len(value) >= 8 and is_mixed and value[0] not in "-$" and looks_like_password(value):
            yield word.start(), word.start() + len(value)
            return


def in_calls(text: str, places: Sequence[int]) -> Iterator[Span]:
    """`auth=("ada", "x")` and `Credentials("ada", "x")`."""
    if "," not in text:
        return
    lower = text.lower()
    for call in pattern(r"""(?:auth|authentication|credentials?) ?=? ?\(["'][^"'\n]{0,80}+["'], ?""").finditer(lower):
        if (found := value_at(text, call.end())) and found[1] and is_secret(SECRET, text[slice(*found[0])]):
            yield found[0]
    # `login("ada", "x")` and `connect("db", "ada", "x", "shop")`, where other things may stand too.
    for call in pattern(r"""(?:login|logon|sign_?in|connect|connection|authenticate)\(["'][^()\n]{0,300}+""").finditer(
        lower
    ):
        for argument in pattern(r""", ?["']([^\s"']++)""").finditer(text, *call.span()):
            if looks_like_password(argument[1]) and not argument[1].islower():
                yield argument.span(1)
