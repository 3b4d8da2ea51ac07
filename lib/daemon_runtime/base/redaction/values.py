"""Whether a value is a secret, given what its name says."""

from collections.abc import Iterable, Iterator

from daemon_runtime.base.redaction.names import LIKELY, PHRASE, PIN, POSSIBLE, SECRET, pattern

Span = tuple[int, int]

# Where a secret is, and not the secret: $NAME, ${{ secrets.NAME }}, %NAME%, <your key>, ****.
_REFERENCE = (
    r"\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$env:\w+|\$?\{\{?[\w .:|-]*\}?\}|%\w+%|<[A-Za-z _-]+>|\*+|\.+|%s|\[redacted\]"
)
_PATH = r"(?:(?:~|\.\.?|\$\w+)?/|[A-Z]:\\)(?:[a-z.][a-z0-9._-]*|[A-Z][a-z]+)(?:[/\\][\w.@*-]*+)*+"
_FILE = r"[\w./*-]+\.(?:pem|key|crt|pub|json|ya?ml|toml|txt|env|conf|cfg|ini|log|md|csv|pdf|png|jpg|py|[jt]sx?|go|sh)"
# Ethereum, Bech32, Base58 (Bitcoin, Tron, Ripple, IPFS), Solana.
_ADDRESS = (
    r"0x[0-9a-fA-F]{40}|(?:bc|tb|ltc|cosmos|addr|npub|lnbc\w{0,12}?)1[02-9ac-hj-np-z]{20,}|baf[a-z2-7]{50,}"
    r"|[13Tr][1-9A-HJ-NP-Za-km-z]{32,33}|(?:Qm)?[1-9A-HJ-NP-Za-km-z]{43,44}"
)
# A word, a ticker, a number, an issue's key, a setting's name or a URL.
_ORDINARY = (
    r"[a-z]{1,5}|[a-z]{0,3}[A-Z]{2,6}(?:\.e)?|[A-Z][a-z]{1,7}|[\d.]{1,12}|[A-Z]+-\d+|[a-z]+(?:[_.][a-z]+)+|\w+://.*|\W+"
)
# A slug, a number with its unit, a URL, an assignment or an email address.
_NO_PASSWORD = r"[a-z]+(?:[-_/.:][a-z0-9]+)+|[\d\W]++\w{0,3}|.*(?:://|=[^=]).*|[\w.+-]+@[a-z0-9-]+(?:\.[a-z]+)+"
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
    return bool(pattern(r"[\d!@#%^*+]").search(value)) or (not value.isupper() and _share_in_words(value) < 0.8)


def is_secret(kind: str, value: str) -> bool:
    if kind == POSSIBLE:
        return "/" not in value[:12] and looks_random(value) and not is_address(value)
    if kind not in (SECRET, PHRASE, PIN, LIKELY) or not value:
        return False
    if (value[0] in "$%{<*[." and pattern(_REFERENCE).fullmatch(value)) or is_location(value):
        return False
    if kind == PIN:
        return len(value) > 3 and "." not in value
    return kind != LIKELY or not (pattern(_ORDINARY).fullmatch(value) or is_address(value))
