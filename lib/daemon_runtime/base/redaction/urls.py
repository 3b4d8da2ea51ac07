"""Finds the secrets in URLs and connection strings that no name points out."""

from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction.names import IN_A_NAME, SECRET, pattern
from daemon_runtime.base.redaction.syntax import line_before
from daemon_runtime.base.redaction.values import Span, is_secret, looks_like_password, looks_like_token

# From such a cue on, the path to a part that is a secret. All that follows that part stays.
_PATHS = {
    "hooks.slack.com/": r"(?:[\w-]++/){3,4}?([A-Za-z0-9]{20,})",
    "hooks.zapier.com/": r"hooks/catch/\d++/(\w++)",
    "/api/webhooks/": r"\d++/([\w-]{16,})",
    "incomingwebhook/": r"(\w{16,})",
    "telegram.org/": r"(?:file/)?bot\d++:([\w-]{16,})",
    "infura.io/": r"(?:ws/)?v3/([\w-]{16,})",
    "alchemy.com/": r"(?:nft/)?v\d/([\w-]{16,})",
    "quiknode.pro/": r"([\w-]{16,})",
    "hc-ping.com/": r"([\w-]{16,})",
    "/with/key/": r"([\w-]{16,})",
    ":5432:": r"[\w*-]++:[\w*.-]++:([^\s\"';&|]++)",  # A line of .pgpass.
}
# In the path of a URL, what follows one of these is a secret if it looks like a token.
_BEFORE_A_TOKEN = ("hook/", "hooks/", "token/", "/key/", "/reset/", "password/", "/verify/", "/invite/", "/magic")
PATH_CUES = (*_PATHS, *_BEFORE_A_TOKEN)
_USER = r"""(?:://[^\s/:"']{0,128}+:|jdbc:oracle:\w++:\w++/)((?:[^\s/@"'`;|]++@)++)|://([\w.-]{16,128}+):?@"""
# Go's `user:password@tcp(host)/db`, and `user:password@host:port` as proxies are given.
_WITHOUT_SCHEME = r"""(?:^|[\s"'=(])[\w.-]++:([^\s/@:"'`;|]++)$"""


def in_user_parts(text: str, places: Sequence[int]) -> Iterator[Span]:
    if ":" not in text:
        return
    if "://" in text or "jdbc:" in text:
        for match in pattern(_USER).finditer(text):
            if match[2]:
                if looks_like_token(match[2]):
                    yield match.span(2)
            elif not match[1].startswith(("$", "{")) and "$(" not in match[1]:
                start, end = match.start(1), match.end(1) - 1
                user = text[max(start - 129, 0) : start - 1].rpartition("/")[2]
                yield (start - 1 - len(user), start - 1) if match[1] == "x-oauth-basic@" else (start, end)
    for at in places:
        word = line_before(text, at, 128).rpartition(" ")[2]
        if text[at] == "@" and ":" in word and "://" not in word and (found := pattern(_WITHOUT_SCHEME).search(word)):
            is_host = pattern(r"@(?:tcp\(|unix\(|/\w|(?!sha)[\w.-]++:\d++\b)").match(text, at, at + 256)
            is_mail = "mailto:" in word or "sip:" in word
            if (
                not is_mail
                and is_secret(SECRET, found[1])
                and (is_host or (looks_like_password(found[1]) and not found[1].islower()))
            ):
                yield at - len(found[1]), at


def in_paths(text: str, places: Sequence[int]) -> Iterator[Span]:
    for at in places:
        head = text[at : at + 20].lower()
        if cue := next((cue for cue in _PATHS if head.startswith(cue)), None):
            if found := pattern(_PATHS[cue]).match(text, at + len(cue), at + 512):
                yield found.span(1)
        elif head.startswith(_BEFORE_A_TOKEN) and "://" in line_before(text, at).rpartition(" ")[2]:
            start = text.find("/", at + 1, at + 20) + 1
            part = text[start : start + 256]
            part = part[: len(part) - len(part.lstrip(IN_A_NAME))]
            if start and looks_like_token(part) and not ("hook" in head and part.count("-") == 4):  # A hook's id.
                yield start, start + len(part)
