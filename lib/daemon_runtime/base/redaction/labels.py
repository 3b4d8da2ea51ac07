"""Finds the secrets that a name points out: in flags, headers, variables, source code, config files and markup."""

from collections.abc import Iterator, Sequence
from re import Match

from daemon_runtime.base.redaction.english import is_common
from daemon_runtime.base.redaction.names import (
    FACT,
    IN_A_NAME,
    KEY,
    PASSWORD,
    PHRASE,
    PIN,
    POSSIBLE,
    SECOND_WORDS,
    SECRET,
    SENSITIVE,
    has_stem,
    kind_of,
    kind_of_pair,
    pattern,
    words_of,
)  # fmt: skip
from daemon_runtime.base.redaction.prose import in_sentence
from daemon_runtime.base.redaction.syntax import QUOTE, line_before, value_at
from daemon_runtime.base.redaction.tables import in_column
from daemon_runtime.base.redaction.values import (
    SHORTEST_TOKEN,
    Span,
    is_secret,
    looks_like_password,
    looks_like_token,
    may_be_password,
    words_at,
)  # fmt: skip

_GAP = r"[ \t]{0,40}+"
_FIELD = rf"[\s,]{{1,40}}+(?:{QUOTE})?"
# From the end of a name to the start of its value.
_LINK = (
    # name="password" type="text" value=
    rf"(?P<pair>(?:{QUOTE})?:?(?: \{{)?(?:{_FIELD}\w{{1,20}}+(?:{QUOTE})? ?[:=] ?[^\s,;&|}}>]{{1,40}}+){{0,2}}?"
    rf"{_FIELD}(?:\w{{0,12}}[Vv]alue|default|content(?==))(?:{QUOTE})? ?[:=] ?)"
    r"|(?P<block>:(?: [|>][-+]?)?\r?\n\s{0,40}+(?:- )?(?=\S++(?<!:)\r?(?:\n|$)))"
    rf"|(?P<fallback>:-|(?:{QUOTE})?[\])]? (?:\|\||\?\?|\?:|or|\{{) (?={QUOTE}))"
    rf"|(?P<assignment>(?:{QUOTE}\]?|\*\*?|`|\[\d{{0,3}}\])?(?:(?::[\w &'?|<>\[\]]{{3,24}}?| string)(?= = ))?"
    rf"{_GAP}(?:=>|<-(?= )|[:?=]?==?|:(?!:)\*{{0,2}}){_GAP}| FOR \S{{1,80}}+ = |%3[Dd]|%22%3[Aa]%22)"
    rf"|(?P<typed>[\]\"']{{1,3}}\)\.(?:(?:fill|type|send_?[kK]eys|set_?[vV]alue|val)\(|value = )(?={QUOTE}))"
    rf"|(?P<call>\((?={QUOTE}))|(?P<next>(?:{QUOTE}\]?){{0,2}}, ?(?={QUOTE}))"
    r"""|(?P<element>(?:"?(?: \w{1,20}+="[^"\n]{0,80}+"){0,2}>(?:<!\[CDATA\[)?"""
    r"""|</(?:key|name)>\s{0,40}+<(?:string|value)>)"""
    r"(?=[^<\s]{1,512}+</))"
    r"|(?P<cell>\*{0,2} {1,40}+\| (?=\S++ {1,80}+\|\r?(?:\n|$)))"
    rf"|(?P<space>(?:{QUOTE})?[ \t]{_GAP})"
)
_CODE = (
    r"[-{\[(]|\$\{|[A-Za-z_][\w.]*+(?:\[[\"']|\[\w*$|\()|[A-Za-z_.]++\["
    r"|(?:self|this|args|os|env|process|config|settings|var|req|request|params|user|data|form|props)\.[A-Za-z_.]+$"
)
# A call that holds a secret as it is, and does not look one up.
_WRAPPER = (
    r"(?i)(?:new )?[\w.:\[\]]{0,40}?"
    rf"(?:secret_?str\w*|string|byte|(?<![a-z])crypt|hash\w*|md5|sha\d|from|::new|^password)\((?=b?{QUOTE})"
)
_YOUR_CODE = r"\b[Yy]our (?:(?!zip|post|error|status|area|promo|discount|order|book|track|refer|source|exit)\w+ )?$"
_SCHEMES = words_of("bearer basic token bot apikey api-key key ssws negotiate")
_AFTER_A_PLAIN_WORD = words_of("string value default or FOR")


def labelled(text: str, places: Sequence[int]) -> Iterator[Span]:
    reached = 0
    for start, end in words_at(text, places, IN_A_NAME):
        if end <= reached or (kind := _kind_at(text, start, end)) in ("", FACT):
            continue
        if kind == POSSIBLE and max(map(len, text[end : end + 128].split()), default=0) < SHORTEST_TOKEN:
            continue
        end += 2 * text.endswith("ontrase?a", 0, end + 2)
        if text[start - 1 : start] == ".":  # `--server.password`
            flag = line_before(text, start, 64).rpartition(" ")[2]
            start -= len(flag) if flag.startswith("--") else 0
        if text[start] != "-" and _reads_on(text[end : end + 14]):
            spans = list(in_sentence(text, start, end, kind))
        elif link := pattern(_LINK).match(text, end):
            spans = list(_linked(text, start, kind, link))
        else:
            spans = []
        if not spans and kind in SENSITIVE:
            spans = list(in_column(text, start, end, kind))
        if spans:
            reached = max(reached, spans[0][1])
            yield from spans


def _reads_on(after: str) -> bool:
    """Whether a sentence goes on or ends after a name. That spares compiling the largest pattern."""
    space, word, _ = [*after.split(" ", 2), "", ""][:3]
    if space:
        return space in (".", "!", "?", "'s")
    return not after or (word.rstrip(".,").isalpha() and word not in _AFTER_A_PLAIN_WORD)


def _kind_at(text: str, start: int, end: int) -> str:
    name = text[start:end]
    lower = name.lower()
    if name.startswith("-p") and not name.replace("-", "").replace("_", "").isalpha():
        return ""  # An option with its value joined to it.
    if lower == "identified":  # SQL's word for it.
        return PASSWORD if text[end : end + 3].lower() in (" by", " wi") else ""
    if lower in SECOND_WORDS and (kind := _kind_after(line_before(text, start, 80), lower)):
        return kind
    kind = kind_of(name)
    # `settingKey=theme settingValue=dark`
    return FACT if kind == KEY and f"{lower.removesuffix('key')}value" in text[end : end + 200].lower() else kind


def _kind_after(before: str, name: str) -> str:
    """Prose and properties part the words of one name: `API key`, `api.key`."""
    if name == "key" and (before.endswith(("PRAGMA ", "option ")) or "ssid" in before.lower()):
        return PASSWORD
    if name == "code" and "our " in before and pattern(_YOUR_CODE).search(before):
        return PIN
    if not before.endswith((" ", ".")):
        return ""
    word = before[:-1].replace(".", " ").replace("-", " ").rpartition(" ")[2].lstrip("\"'(*2")
    return kind_of_pair(word.lower(), name)


def _linked(text: str, start: int, kind: str, link: Match[str]) -> Iterator[Span]:
    form, at, name = link.lastgroup, link.end(), text[start : link.start()].lower()
    before = line_before(text, start, 24)
    if link[0][0] == "=" and link[0].rstrip() == "=" != link[0]:
        return  # In `PASSWORD= rm x` the variable is empty.
    if form == "next" and name[0] != "-" and not pattern(r"""[(\[] ?\\*["']#?[\w.]*$|\{$|\[\w+=\W?$""").search(before):
        return  # One name in a list of names.
    if form == "next" and name[0] != "-" and pattern(r"""["'][A-Za-z_]+["'] ?[,\]]""").match(text, at, at + 64):
        return
    if form == "element" and link[0][0] == '"' and not pattern(r'(?:key|name)="[\w.]*$').search(before):
        return  # <label for="password">
    if form == "space" and name[0] != "-" and not (name == "bearer" or text.startswith(("'", '"'), at)):
        yield from in_sentence(text, start, link.start(), kind)
    elif name.endswith("cookie") and (cookies := list(_cookies(text, at))):
        yield from cookies
    elif kind == PHRASE and link[0].endswith((": ", " = ")) and (words := _phrase_at(text, at)):
        yield words.span()
    elif span := _value(text, name, before, kind, link):
        yield span
    elif form == "assignment" and link[0].endswith(": ") and pattern(r"[A-Za-z]+ [a-zA-Z]").match(text, at, at + 32):
        yield from in_sentence(text, start, link.start(), kind)


def _value(text: str, name: str, before: str, kind: str, link: Match[str]) -> Span | None:
    form, at = link.lastgroup, link.end()
    if form == "assignment" and "(" in text[at : at + 48] and (wrapper := pattern(_WRAPPER).match(text[at : at + 64])):
        at += wrapper.end()
    if link[0] == "=" and (enclosed := pattern(r"\{[^\s{}]{1,128}+\};").match(text, at)):  # ODBC's quotes.
        return at + 1, enclosed.end() - 2
    if link[0] == " = " and (opening := pattern(rf"\[(?={QUOTE})|\({QUOTE}[\w.@-]++{QUOTE}, ?").match(text, at)):
        at = opening.end() if kind in (PASSWORD, SECRET) else at
    # Elsewhere a shell would run what stands between backticks.
    at += link[0].endswith((": ", "** ", " = ", ":= ")) and bool(pattern(r"`[^\s`]++`").match(text, at, at + 256))
    if not (found := _after_scheme(text, at, name)):
        return None
    (start, end), quoted = found
    value, after = text[start:end], text[end : end + 12]
    if form == "element":
        value = value.removesuffix("]]")
    if not quoted and (_is_code(value, name, link[0], after) or _goes_on(value, kind, link[0], after)):
        return None
    if (kind == POSSIBLE and link[0] == ":") or before.endswith("--- "):  # A cache's key, or a test that passed.
        return None
    # In a query, a key is the caller's own.
    if not is_secret(kind, value) and not (before.endswith(("?", "&")) and looks_like_token(value)):
        return None
    if name.startswith("cred") and not quoted and (after.startswith(" / ") or ":" in value):
        return None  # A user and a password, which prose.py tells apart.
    # `get_token("github")`, `secrets:list` and `sudo -p password: rm -r x` assign nothing.
    is_doubtful = (
        (form == "space" and name[0] != "-" and (kind not in (PASSWORD, SECRET) or not quoted))
        or (form == "next" and name[0] != "-" and (kind not in (PASSWORD, SECRET) or after[1:2] not in ")}"))
        or (form == "call" and not (name.startswith(("set", "with", "password")) and after[1:2] == ")"))
        or (form == "block" and "|" not in link[0] and before.strip() not in ("", "-"))
        or (
            link[0] == ":"
            and not pattern(r" /$| -[\w-]*pass\w* $|\$\{[\w.]*$").search(before)
            and name != "authorization"
        )
        or (before.endswith(":") and form == "assignment" and not quoted and link[0] != "=")
        or (link[0] == ": " and after.startswith((" -", " /")))
    )
    if is_doubtful:
        value = value if quoted else value.rstrip(".")
        if not (looks_like_password(value) or looks_like_token(value) or (kind == PIN and value.isdigit())):
            return None
    elif _is_something_else(value, form, is_flag=name[0] == "-", is_quoted=quoted):
        return None
    elif link[0] == ": " and not quoted and value.endswith(".") and value[:-1].isalnum():
        value = value[:-1]
    return start, start + len(value)


def _is_something_else(value: str, form: str | None, *, is_flag: bool, is_quoted: bool) -> bool:
    """The next option or setting, or a common word in the next cell or line."""
    if form == "space":
        return not is_quoted and (value[0] == "-" or bool(pattern(r"[a-z]+=[^=]").match(value)))
    return form in ("next", "block", "cell") and not (may_be_password(value) or (is_flag and " " in value))


def _is_code(value: str, name: str, link: str, after: str) -> bool:
    """Whether a word without quotes is an expression, as in `self.password = password` or `token == self.eof`."""
    if link == " == " or (link == " = " and value.lower() == name.strip("_")) or pattern(_CODE).match(value):
        return True
    if link == " = " and (is_common(value) or pattern(r"[A-Za-z]*+[_.][A-Za-z_.]++|[a-z]{1,2}").fullmatch(value)):
        return True
    is_variable = value.replace("_", "").replace(".", "").isalpha() and has_stem(value.lower())
    return is_variable and (after.startswith((",", ")", " }", " |", " =")) or (after.startswith(";") and link != "="))


def _goes_on(value: str, kind: str, link: str, after: str) -> bool:
    """Whether a word after a colon only begins a sentence, as in `auth: refresh tokens early`."""
    if not (link.endswith(" ") and link.strip(" *") == ":") or not value.rstrip(".").replace("-", "").isalpha():
        return False
    has_more = bool(pattern(r" [a-z]+(?![\w:=])").match(after))
    is_short = len(value) < 4 and has_more
    return (
        is_short or is_common(value.rstrip(".")) or (has_more and kind != PASSWORD and not looks_like_password(value))
    )


def _phrase_at(text: str, at: int) -> Match[str] | None:
    return pattern(r"[a-z]+(?: [a-z]+){2,23}\b").match(text, at)


def _after_scheme(text: str, at: int, name: str) -> tuple[Span, bool] | None:
    """As `value_at`, but of `Bearer x` only the x."""
    if not (found := value_at(text, at)):
        return None
    start, end = found[0]
    scheme = text[start:end].partition(" ")[0]
    at = start + len(scheme) + 1
    if text[at - 1 : at] != " " or text.startswith(("'", '"'), at) or not (rest := value_at(text, at)):
        return None if scheme.lower() in _SCHEMES and name.endswith(("authorization", "auth")) else found
    value = text[slice(*rest[0])]
    is_other_scheme = name.endswith("authorization") and scheme.replace("-", "").isalpha() and looks_like_token(value)
    if scheme.lower() in _SCHEMES or is_other_scheme:
        return None if value.startswith("token=") else rest
    return found


def _cookies(text: str, at: int) -> Iterator[Span]:
    at += text.startswith(("'", '"'), at)
    while cookie := pattern(r"""([\w.-]{1,64}+)=([^\s;"'`$&|\\]{1,4096}+)(?:; ?)?""").match(text, at):
        if cookie[1].lower() not in ("path", "domain", "expires", "max-age", "samesite"):
            yield cookie.span(2)
        at = cookie.end()


def in_manifests(text: str, places: Sequence[int]) -> Iterator[Span]:
    """Whatever their names, the values of a Kubernetes Secret."""
    for document in pattern(r"(?m)(?:^(?!---).*+\n?)++").finditer(text):
        if pattern(r"(?m)^kind: Secret\s*?$").search(text, *document.span()):
            for data in pattern(r"(?m)^(?:stringD|d)ata:\r?\n(?: .*+\n?)++").finditer(text, *document.span()):
                for entry in pattern(r"(?m)^ ++([\w.-]++): ").finditer(text, *data.span()):
                    found = kind_of(entry[1]) != FACT and value_at(text, entry.end())
                    if found and is_secret(SECRET, text[slice(*found[0])]):
                        yield found[0]
