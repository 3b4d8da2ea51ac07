"""What a name says of its value. Whole words count, in any case style: `secretary` is not a secret."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

pattern: Callable[[Any], re.Pattern[Any]] = cache(re.compile)

# What a name holds. An empty string stands for a name that says nothing.
SECRET = "secret"
PHRASE = "phrase"  # A secret of several words.
PIN = "pin"  # A secret, unless it is a chip's pin or a version.
LIKELY = "likely"  # A secret, unless the value reads as something else: {"token": "USDC"}.
POSSIBLE = "possible"  # A secret only if the value looks random: {"key": "colour"}.
FACT = "fact"  # An id, a payee or an amount, however random it looks.
SENSITIVE = frozenset([SECRET, PHRASE, PIN, LIKELY])

# Each name that may hold a secret has one of these in it.
STEMS = (
    "pass", "pw", "secret", "token", "key", "auth", "cred", "cookie", "bearer", "jwt", "sess", "mnemonic", "seed",
    "phrase", "pin", "otp", "cv", "card", "ssn", "sig", "salt", "psk", "wif", "xprv", "code", "identified",
)  # fmt: skip


def words_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ANYWHERE = {
    **dict.fromkeys(words_of("password passwords passwd passcode secret secrets credential credentials"), SECRET),
    **dict.fromkeys(words_of("passphrase mnemonic"), PHRASE),
}
_LAST = {
    **dict.fromkeys(
        words_of("authorization cookie cookies bearer jwt creds otp totp cvv cvc ssn psk wif xprv"), SECRET
    ),
    **dict.fromkeys(words_of("token pass pwd pw auth seed sig salt"), LIKELY),
    **dict.fromkeys(words_of("key keys tokens session signature"), POSSIBLE),
    "pin": PIN,
}
# A last word, and the words before it that make it a secret. They may also be written as one.
_PAIRS = {
    "key": words_of(
        "api access secret private priv signing encryption decryption master license licence session auth account app"
        " client consumer shared preshared subscription service admin deploy hmac aes ssh wallet recovery unseal"
    ),
    "keys": words_of("api access secret private signing encryption"),
    "token": words_of("api access auth refresh id session bearer bot oauth security private secret csrf xsrf"),
    "tokens": words_of("api access auth refresh"),
    "phrase": words_of("seed recovery secret backup pass"),
    "words": words_of("seed recovery"),
    "code": words_of("auth authorization access security verification recovery backup otp totp mfa pin"),
    "codes": words_of("recovery backup"),
    "number": words_of("card"),
    "card": words_of("credit debit"),
}
# These say which secret, or in what form, and change nothing.
_NEUTRAL = words_of(
    "value val data text plain raw hex b base pem json str string hash header new old current confirm confirmation"
    " prod production live dev test staging"
)
# As the last word, these name a fact, also about a secret: `password_file`, `token_amount`.
_FACTS = words_of(
    "id ids uuid arn ref name names username user login email label title type kind path paths file filename dir folder"
    " url uri host endpoint region address addr to from payee recipient account iban wallet mint contract symbol amount"
    " price wei sats balance total count limit length size ttl age days expiry expires at version format"
    " method mode scope scopes policy provider manager store field prompt hint reset required enabled stdin env helper"
    " hash sha digest checksum etag commit tx txid cid cursor fingerprint thumbprint pubkey"
)
# Before `key` or `token`, these name something that opens nothing.
_HARMLESS = words_of(
    "public pub publishable host primary foreign sort partition range row hash cache object s bucket file issue project"
    " parent idempotency routing lookup unique group index map dedup translation shortcut page next continuation sync"
    " pagination max min num total input output from to sell buy base quote stop eos bos pad first second last random"
)
_QUESTIONS = words_of("has is use no show ask skip allow include")
_GLUED = ("password", "passwd", "passphrase", "secret", "token", "pass", "pwd", "pw")
_LONGEST_NAME = 128


def has_stem(lower: str) -> bool:
    return any(map(lower.__contains__, STEMS))


def _words(name: str) -> list[str]:
    if name.islower() and name.replace("_", "").isalpha():
        return [word for word in name.split("_") if word]
    return [word.lower() for word in pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall(name)]


def _unglued(word: str) -> list[str]:
    """`PGPASSWORD` and `apikey` are two words each."""
    for last, firsts in _PAIRS.items():
        if word.endswith(last) and word.removesuffix(last) in firsts and word not in _ANYWHERE:
            return [word.removesuffix(last), last]
    for last in _GLUED:
        if word.endswith(last) and word not in (last, "bypass", "compass", "surpass", "overpass", "oldpwd"):
            return [word.removesuffix(last), last]
    return [word]


@lru_cache(maxsize=2048)
def _kind(name: str) -> str:
    words = _words(name)
    plain = FACT if words and words[-1] in _FACTS else ""
    if not has_stem(name.lower()):
        return plain
    words = [part for word in words for part in _unglued(word)]
    while len(words) > 1 and words[-1] in _NEUTRAL:
        words.pop()
    before, last = ["", "", *words][-2:]
    if before in _PAIRS.get(last, ()):
        return PHRASE if last in ("phrase", "words") else SECRET
    if last.endswith(("sessid", "sessionid")) and last != "sessionid":  # A web server's cookie.
        return SECRET
    if last == "sessionid" or (before, last) == ("session", "id"):
        return POSSIBLE
    if last in _FACTS or (len(words) > 1 and words[0] in _QUESTIONS):
        return FACT
    if kind := next((_ANYWHERE[word] for word in words if word in _ANYWHERE), ""):
        return kind
    if last in _LAST and before in _HARMLESS:
        return FACT
    if before and last in ("pwd", "pw"):
        return SECRET
    return LIKELY if before and last == "key" else _LAST.get(last, plain)


def kind_of(name: str) -> str:
    return _kind(name[-_LONGEST_NAME:])


def is_sensitive(name: str) -> bool:
    """Whether a name is one for a secret."""
    return kind_of(name) in SENSITIVE
