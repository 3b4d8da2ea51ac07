"""What a name says of its value. Whole words count, in any case style: `secretary` is not a secret."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

pattern: Callable[[Any], re.Pattern[Any]] = cache(re.compile)

LOWER, DIGITS = "abcdefghijklmnopqrstuvwxyz", "0123456789"
ALPHANUMERIC = LOWER + LOWER.upper() + DIGITS
IN_A_NAME = ALPHANUMERIC + "_-"

# What a name holds. An empty string stands for a name that says nothing.
PASSWORD = "password"  # A secret that a person chose, so that any word may be one.
SECRET = "secret"
PHRASE = "phrase"  # A secret of several words.
PIN = "pin"  # A few digits, unless it is a chip's pin or a version.
STORED = "stored"  # A secret, or the name under which one is stored: {"secret": "db-credentials"}.
LIKELY = "likely"  # A secret, unless the value reads as something else: {"token": "USDC"}.
KEY = "key"  # A secret, unless the value reads as a name: {"eventKey": "OrderCreated2"}.
POSSIBLE = "possible"  # A secret only if the value looks random: {"key": "colour"}.
FACT = "fact"  # An id, a payee or an amount, however random it looks.
SENSITIVE = frozenset([PASSWORD, SECRET, PHRASE, PIN, STORED, LIKELY, KEY])

# Each name that may hold a secret has one of these in it.
STEMS = (
    "pass", "pw", "secret", "token", "key", "auth", "cred", "cookie", "bearer", "jwt", "sess", "mnemonic", "seed",
    "phrase", "pin", "otp", "cvv", "cvc", "card", "ssn", "sig", "salt", "psk", "wif", "xprv", "code", "identified",
    "_pat", "-pat", "appid", "assertion", "answer", "kennwort", "contrase", "senha", "wachtwoord", "hmac", "mfa",
    "number", "words",
)  # fmt: skip


def words_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ANYWHERE = {
    **dict.fromkeys(words_of("password passwords passwd passcode passwort kennwort senha wachtwoord"), PASSWORD),
    **dict.fromkeys(words_of("contrase contrasena"), PASSWORD),  # An ñ ends a name.
    **dict.fromkeys(words_of("secret secrets credential credentials"), SECRET),
    **dict.fromkeys(words_of("passphrase mnemonic"), PHRASE),
}
_LAST = {
    **dict.fromkeys(words_of("pass pwd pw psk"), PASSWORD),
    **dict.fromkeys(words_of("authorization cookie cookies bearer jwt creds ssn wif xprv"), SECRET),
    **dict.fromkeys(words_of("token auth seed sig salt pepper"), LIKELY),
    **dict.fromkeys(words_of("key keys tokens session signature pat appid assertion hmac code"), POSSIBLE),
    **dict.fromkeys(words_of("pin otp totp cvv cvc mfa"), PIN),
}
_KEYS = (
    "api access secret private priv signing encryption decryption master license licence session auth account app"
    " application client consumer shared preshared subscription service admin deploy hmac aes ssh wallet recovery"
    " unseal activation product stream write integration jwt"
)
_TOKENS = "api access auth refresh id session bearer bot oauth security private secret csrf xsrf"
_CODES = (
    "auth authorization authentication access security verification recovery backup otp totp mfa fa pin time login"
    " sms door gate alarm unlock reset pairing factor authenticator activation lockbox safe"
)
# A last word, the words before it that make it a secret, and the kind. The two may also be written as one.
_PAIRS = {
    "key": (words_of(_KEYS), SECRET),
    "keys": (words_of("api access secret private signing encryption"), SECRET),
    "token": (words_of(_TOKENS), SECRET),
    "tokens": (words_of("api access auth refresh"), SECRET),
    "phrase": (words_of("seed recovery secret backup pass"), PHRASE),
    "words": (words_of("seed recovery"), PHRASE),
    "code": (words_of(_CODES), PIN),
    "codes": (words_of("recovery backup"), PIN),
    "number": (words_of("card pin"), PIN),
    "card": (words_of("credit debit"), PIN),
    "answer": (words_of("security secret"), PASSWORD),
    "passe": (words_of("de"), PASSWORD),
    "auth": (words_of("master basic proxy"), PASSWORD),
}  # fmt: skip
SECOND_WORDS = frozenset(_PAIRS)
# These say which secret, or in what form, and change nothing.
_NEUTRAL = words_of(
    "value val data text plain raw hex b base pem json str string hash header new old current confirm confirmation"
    " prod production live dev test staging primary secondary"
)
# As the last word, these name a fact, also about a secret: `password_file`, `token_amount`.
_FACTS = words_of(
    "id ids uuid arn ref name names username user login email label title type kind path paths file filename dir folder"
    " url uri host endpoint region address addr to from payee recipient account iban wallet mint contract symbol amount"
    " price wei sats balance total count limit length size ttl age days expiry expires at version format"
    " method mode scope scopes policy provider manager store field prompt hint reset required enabled stdin env helper"
    " hash sha digest checksum etag commit tx txid cid cursor fingerprint thumbprint pubkey domain port namespace"
    " document doc spreadsheet playlist list video channel project database description fd command cmd algorithm"
    " encoder strength error message placeholder status source location timeout rotation changed role tenant"
    " profile engine used alias labels annotations metadata principal audience issuer accessor"
)
# Before `key`, `token` or `pass`, these name something that opens nothing.
_HARMLESS = words_of(
    "public pub publishable host primary foreign sort partition range row hash cache object s bucket file issue project"
    " parent idempotency routing lookup unique group index map dedup translation shortcut page next continuation sync"
    " pagination max min num total input output from to sell buy base quote stop eos bos pad first second last random"
    " parameter param setting config flag feature space metric component environment field tag label property item"
    " attribute column record entity resource message query storage state epic board team recv lsign sign context"
    " boarding render day season proxy fastcgi uwsgi grpc low high multi single"
)
_QUESTIONS = words_of("has is use no show ask skip allow include enable forgot existing persist")
_GLUED = ("password", "passwd", "passphrase", "secret", "token", "pass", "pwd", "pw")
_NOT_GLUED = words_of(
    "bypass compass surpass overpass underpass trespass encompass oldpwd"
    " sshpass gopass lpass keepass getpass askpass htpasswd"
)
_LONGEST_NAME = 128


def has_stem(lower: str) -> bool:
    return any(map(lower.__contains__, STEMS))


def words_in(name: str) -> list[str]:
    if name.replace("_", "").isalpha() and (name.islower() or name.isupper() or name[1:].islower()):
        return [word for word in name.lower().split("_") if word]
    return [word.lower() for word in pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall(name)]


def _unglued(word: str) -> list[str]:
    """`PGPASSWORD` and `apikey` are two words each."""
    for last, (firsts, _) in _PAIRS.items():
        if word.endswith(last) and word.removesuffix(last) in firsts and word not in _ANYWHERE:
            return [word.removesuffix(last), last]
    if word.endswith("apikey"):
        return ["api", "key"]
    for last in _GLUED:
        if word.endswith(last) and word != last and word not in _NOT_GLUED:
            return [word.removesuffix(last), last]
    return [word]


def kind_of_pair(first: str, second: str) -> str:
    return _PAIRS[second][1] if second in _PAIRS and first in _PAIRS[second][0] else ""


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    words = words_in(name)
    plain = FACT if words and words[-1] in _FACTS else ""
    if not has_stem(f"_{name.lower()}"):
        return plain
    words = [part for word in words for part in _unglued(word)]
    while len(words) > 1 and words[-1] in _NEUTRAL:
        words.pop()
    before, last = ["", "", *words][-2:]
    if kind := kind_of_pair(before, last):
        return kind
    if last.endswith(("sessid", "sessionid")) and last != "sessionid":  # A web server's cookie.
        return SECRET
    if last == "sessionid" or (before, last) == ("session", "id"):
        return POSSIBLE
    if last in _FACTS or (len(words) > 1 and words[0] in _QUESTIONS):
        return FACT
    if (
        last in ("secret", "secrets", "credential")
        and before in ("", "pull", "tls")
        and not name.lower().endswith(("ing", "value"))
    ):
        return STORED
    if kind := next((_ANYWHERE[word] for word in words if word in _ANYWHERE), ""):
        return kind
    if last in _LAST and before in _HARMLESS:
        return FACT
    if name.isupper() and before and last in ("key", "token", "pat"):  # A variable of the environment.
        return SECRET
    is_qualified = name.isupper() and last not in _LAST and ("key" in words or "token" in words)  # TOKEN_GITHUB
    return KEY if is_qualified or (before and last in ("key", "pat")) else _LAST.get(last, plain)


def kind_of(name: str) -> str:
    return _kind(name[-_LONGEST_NAME:])


def is_sensitive(name: str) -> bool:
    """Whether a name is one for a secret."""
    return kind_of(name) in SENSITIVE


def holds_a_secret(path: str) -> bool:
    """Whether a file is named for the one secret in it: `/run/secrets/db_password`."""
    name = path.rpartition("/")[2].removesuffix(".txt").lstrip(".")
    return name != "passwd" and "." not in name and is_sensitive(name)
