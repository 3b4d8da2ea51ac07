"""Whether a value is a secret, given what its name says."""

from collections.abc import Iterable, Iterator

from daemon_runtime.base.redaction.english import JOINING, SETTINGS, is_common
from daemon_runtime.base.redaction.names import (
    KEY,
    LIKELY,
    PASSWORD,
    PIN,
    POSSIBLE,
    SENSITIVE,
    STORED,
    kind_of,
    pattern,
    words_of,
)

Span = tuple[int, int]

# Where a secret is, and not the secret: $NAME, ${{ secrets.NAME }}, %NAME%, <your key>, ****.
_REFERENCE = (
    r"\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$env:\w+|\$?\{\{?[\w .:|-]*\}?\}|%\w+%|<[A-Za-z _-]+>|\*+|\.+|\[redacted\]"
    r"|\W{1,3}|\$\d|(?:%s|\$?\{[\w.!]*+\}|\\n|[: ])++"
)
_PATH = (
    r"(?:(?:~|\.\.?|\$\w+)?/|[A-Z]:\\)(?:[a-z.][a-z0-9._-]*|[A-Z][a-z]+)(?:[/\\][\w.@*-]*+)*+"
    r"|[a-z]{2,12}(?:/[a-z][a-z\d_.-]*+)++"
)
_FILE = r"[\w./*-]+\.(?:pem|key|crt|pub|json|ya?ml|toml|txt|env|conf|cfg|ini|log|md|csv|pdf|png|jpg|py|[jt]sx?|go|sh)"
# Ethereum, Bech32, Base58 (Bitcoin, Tron, Ripple, IPFS), Solana.
_ADDRESS = (
    r"0x[0-9a-fA-F]{40}|(?:bc|tb|ltc|cosmos|addr|npub|lnbc\w{0,12}?)1[02-9ac-hj-np-z]{20,}|baf[a-z2-7]{50,}"
    r"|[13Tr][1-9A-HJ-NP-Za-km-z]{32,33}|(?:Qm)?[1-9A-HJ-NP-Za-km-z]{43,44}"
)
# A word, a ticker, a number, an issue's key, a setting's name or a URL.
_ORDINARY = (
    r"[a-z]{1,8}|[a-z]{0,3}\d?[A-Z]{2,6}(?:\.e)?|[A-Z][a-z]{1,7}|\d{1,12}|\d+\.[\d.]+|[A-Z]+-[A-Z]*\d+|[A-Z]{2,5}\d{1,4}|[a-z]+(?:[_.-][a-z]+)+"
    r"|\w+://.*|\W+|[\w.+-]+@[a-z0-9-]+(?:\.[a-z]+)+"
)
# A slug, a number with its unit, a URL, an assignment, an email address or the name of a standard.
_NO_PASSWORD = (
    r"[a-z]+\d?(?:[-_/.:][a-z0-9]+)+|[\d\W]++\w{0,3}|.*(?:://|=[^=]).*|[\w.+-]+@[a-z0-9-]+(?:\.[a-z]+)+"
    r"|(?i:oauth|base|sha|aes|argon|pbkdf|utf|ed|rsa|[her]s|x|python|ipv)-?\d+(?:id)?|[A-Z]+-\d+|\d{4}-\d\d-\d\d\S*"
)
# `React@18`, `Issue#77`, an account at a host, or a part of a URL.
_NAME_WITH_SIGN = r"[\w-]+(?:[@#^~*]|\+\+?)[a-z]*[\d.-]+|[a-z_][\w-]*@[a-z][a-z\d-]*|.*%[\dA-F]{2}.*"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# The parts of the names that secrets are stored under.
_IN_A_STORED_NAME = words_of(
    "db database tls cert certs creds credentials auth password token registry prod staging api"
)
_SAYS_SO = ("secret", "token", "passw", "change")
SHORTEST_TOKEN = 16
_VOWELS = frozenset("aeiouyAEIOU_.:-")


def words_at(text: str, places: Iterable[int], alphabet: str) -> Iterator[Span]:
    """Each run of these characters that has one of the places in it."""
    end = 0
    for at in places:
        if at >= end:
            start, reached, end = at, end, at
            # In steps, since a slice of the whole rest would make this quadratic.
            while (part := text[start - 64 if start - 64 > reached else reached : start]) and part[-1] in alphabet:
                start -= len(part) - len(part.rstrip(alphabet))
            while (part := text[end : end + 64]) and part[0] in alphabet:
                end += len(part) - len(part.lstrip(alphabet))
            if end > at:
                yield start, end


def is_address(value: str) -> bool:
    return bool(pattern(_ADDRESS).fullmatch(value))


def is_location(value: str) -> bool:
    return ("/" in value or "." in value or "\\" in value) and bool(pattern(f"{_PATH}|{_FILE}").fullmatch(value))


def _share_in_words(value: str) -> float:
    pieces = pattern(r"[A-Z]?[a-z]{3,}|[_.:-]").findall(value)
    return sum(len(piece) for piece in pieces if not _VOWELS.isdisjoint(piece)) / len(value)


def looks_random(value: str) -> bool:
    """As keys do, and as `OAuth2CallbackHandler` does not: little of it reads as words."""
    for run in pattern(r"[A-Za-z0-9]{16,}").findall(value):
        if run.islower() or run.isupper():
            if len(run) >= 30 and sum(map(str.isdigit, run)) > 2:
                return True
        elif not run.isdigit() and _share_in_words(run) < (0.5 if run.isalpha() else 0.65):
            return True
    return False


def looks_like_password(value: str) -> bool:
    """For a place where an ordinary word could stand as well."""
    if len(value) < 6 or " " in value or is_location(value) or pattern(_NO_PASSWORD).fullmatch(value):
        return False
    return bool(pattern(r"[\d!@#%^*+]").search(value)) or (
        len(value) > 9 and not value.isupper() and _share_in_words(value) < 0.8
    )


def looks_like_token(value: str) -> bool:
    """For a place where a token is expected. Anywhere else, ids look the same."""
    if len(value) < SHORTEST_TOKEN or " " in value or is_location(value) or is_address(value):
        return False
    if looks_random(value) or pattern(_UUID).fullmatch(value):
        return True
    return any(len(pattern(r"\d+").findall(run)) > 1 for run in pattern(r"[A-Za-z0-9]{16,}").findall(value))


def is_strong(value: str) -> bool:
    """Both cases, a digit and a sign, as rules for passwords demand and as no name or id has them."""
    is_name = pattern(_NAME_WITH_SIGN).fullmatch(value)
    return len(value) > 7 and not is_name and bool(pattern(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d).+[!#%@+^]").match(value))


def may_be_password(value: str) -> bool:
    """For a place where a password is expected, so that a plain word will do if it is not a common one."""
    if len(value) < 4 or value[0] == "-" or " " in value or "://" in value or is_common(value):
        return False
    return is_secret(PASSWORD, value) and not pattern(r"[\w.+-]+@[a-z0-9-]+(?:\.[a-z]+)+|[a-z_-]+=[^=].*").fullmatch(
        value
    )


def is_secret(kind: str, value: str) -> bool:
    if kind == POSSIBLE:
        return "/" not in value[:12] and looks_like_token(value) and not pattern(_UUID).fullmatch(value)
    if kind not in SENSITIVE or not value or value.lower() in SETTINGS:
        return False
    if _is_reference(value) or is_location(value):
        return False
    if kind == PIN:
        return len(value) > 2 and not pattern(r"\D{1,8}|.*\..*|(?:GPIO|GP|P[A-K]|[AD])_?\d\d?").fullmatch(value)
    if kind == STORED and value.islower() and len(parts := value.replace("_", "-").split("-")) > 1:
        is_name = not _IN_A_STORED_NAME.isdisjoint(parts) or (len(parts) == 2 and parts[1].isalpha())
        return not is_name or "secret" in parts or not all(part.isalpha() or part.isdigit() for part in parts)
    if kind == KEY and not any(map(value.lower().__contains__, _SAYS_SO)):
        as_name = pattern(r"(?:[A-Z]?[a-z]{2,}+|[A-Z]++|\d{1,4}+(?![a-z])|[_.:/-])++").fullmatch(value)
        return looks_like_token(value) or is_strong(value) or (not as_name and looks_like_password(value))
    if kind in (LIKELY, KEY):
        is_ordinary = pattern(_ORDINARY).fullmatch(value) and not any(map(value.__contains__, _SAYS_SO))
        return not (is_ordinary or is_address(value) or is_common(value))
    return not (_is_message(value) or (kind == PASSWORD and len(value) < 4 and value.isdigit()))


def _is_reference(value: str) -> bool:
    if value.isalnum():
        return False
    if value.isupper() and value.replace("_", "").isalpha():
        return kind_of(value) in SENSITIVE  # A variable's name.
    return not value[0].isalnum() and bool(pattern(_REFERENCE).fullmatch(value))


def _is_message(value: str) -> bool:
    """`Enter your password`, as forms and translations have under such names."""
    words = value.lower().rstrip(".:!? ").split()
    return len(words) > 1 and "password" in words and (value[0].isupper() or not JOINING.isdisjoint(words))
