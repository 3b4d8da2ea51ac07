"""Finds the secrets that source code passes by position: `smtp.login(user, "x")`."""

from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction.names import SECRET, pattern
from daemon_runtime.base.redaction.syntax import value_at
from daemon_runtime.base.redaction.values import Span, is_secret, looks_like_password, looks_like_token, may_be_password

_LAST, _BY_LOOKS = -1, -2
# How a function's name ends, in lower case, and which of its arguments is the secret. The first that fits counts.
_PLACES = {
    **dict.fromkeys(["plainauth(", "connect(", "connection(", "pdo(", "mysqli(", "ftp("], 2),
    **dict.fromkeys(["login(", "logon(", "signin(", "sign_in(", "auth(", "auth=(", "auth = (", "authenticate("], 1),
    **dict.fromkeys(["authentication(", "credential(", "credentials(", "wifi.begin(", "bind_s(", "basic("], 1),
    **dict.fromkeys(["smtp(", "imap(", "smtpclient(", "ldap(", "jenkins("], _BY_LOOKS),
    **dict.fromkeys(["sequelize(", "keyring.set_password("], 2),
    **dict.fromkeys(["store.load(", "loginas(", "login_as(", "userpassword("], 1),
    **dict.fromkeys(["jwt.sign(", "jwt.verify(", "jwt.encode(", "jwt.decode(", "createhmac("], 1),
    **dict.fromkeys(["create_user(", "createuser(", "superuser(", "add_user(", "adduser(", "andpassword("], _LAST),
    **dict.fromkeys(["hashpw(", "checkpw(", "crypt.hash(", "hashsync(", "hmac.new(", "fernet(", "password_hash("], 0),
    **dict.fromkeys(["hash_password(", "hashpassword(", "make_password(", "check_password(", "encoder.encode("], 0),
    **dict.fromkeys(["crypt(", "client(", "api(", "bot(", "stripe(", "btoa(", "b64encode(", "unlock("], _BY_LOOKS),
}
CUES = tuple(_PLACES)
_ARGUMENT = r"""\s*+((?:[^,()"'{}]++|"[^"\n]*+"|'[^'\n]*+'|\([^()]*+\)|\{[^{}]*+\})*+)[,)]"""
_MOST_ARGUMENTS = 6


def in_calls(text: str, places: Sequence[int]) -> Iterator[Span]:
    for at in places:
        head = text[at : at + 24].lower()
        if name := next((name for name in _PLACES if head.startswith(name)), None):
            yield from _in_call(text, name, _literals(text, at + len(name)))


def _literals(text: str, at: int) -> list[Span | None]:
    """Of each argument, the span of its text if it is a string."""
    found: list[Span | None] = []
    while len(found) < _MOST_ARGUMENTS and (argument := pattern(_ARGUMENT).match(text, at, at + 512)):
        value = value_at(text, argument.start(1))
        found.append(value[0] if value and value[1] else None)
        at = argument.end()
        if argument[0].endswith(")"):
            break
    return found


def _in_call(text: str, name: str, literals: list[Span | None]) -> Iterator[Span]:
    place = _PLACES[name]
    if place == _LAST:
        place = len(literals) - 1 if len(literals) > 2 or name == "andpassword(" else _BY_LOOKS
    if name.startswith("login") and len(literals) == 3 and not literals[0]:
        place = 2  # A page or a client comes first.
    if name == "connect(" and len(literals) > 1 and not literals[1]:
        place = _BY_LOOKS  # A host and a port.
    for index, span in enumerate(literals):
        if span is None or not is_secret(SECRET, value := text[slice(*span)]):
            continue
        if name in ("btoa(", "b64encode("):
            if pair := pattern(r"[\w.@-]+:([^\s/]{4,})").fullmatch(value):
                yield span[0] + pair.start(1), span[1]
        elif index == place:
            is_name = "_" in value and value.islower() and value.replace("_", "").isalpha()
            if name.startswith("jwt") or (may_be_password(value) and not is_name):
                yield span
        elif name.startswith(("client", "api", "bot", "stripe")):
            if looks_like_token(value) and index == len(literals) - 1:
                yield span
        elif (
            index >= max(place - 1, name.endswith("user("))
            and looks_like_password(value)
            and not (value.islower() or value.isupper())
        ):
            yield span
