"""Finds the secrets that give themselves away: vendors' tokens, random keys, card numbers and seed phrases."""

from collections.abc import Iterator
from functools import cache

from daemon_runtime.base.redaction.names import FACT, has_stem, kind_of, pattern
from daemon_runtime.base.redaction.values import Span, is_address, looks_random

_PREFIXES = (
    "sk-", "sk_", "rk_live_", "rk_test_", "whsec_", "ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-",
    "glrt-", "xoxa-", "xoxb-", "xoxp-", "xoxs-", "xapp-", "npm_", "pypi-AgE", "hf_", "gsk_", "xai-", "pplx-", "r8_",
    "AIza", "GOCSPX-", "AKIA", "ASIA", "shpat_", "shpss_", "sq0atp-", "sq0csp-", "lin_api_", "ntn_", "dckr_pat_",
    "glsa_", "sbp_", "PMAK-", "NRAK-", "ATATT", "xkeysib-", "xprv", "nsec1",
)  # fmt: skip
_DOTTED = r"\b(?:eyJ[\w-]{6,}+\.[\w-]{6,}+\.?[\w.-]*+|(?:SG|ya29)\.[\w.-]{20,}+)"
_SEED_WORDS = 12


def in_urls(text: str) -> Iterator[Span]:
    for match in pattern(r"""://[^\s/@:"']{0,128}+:((?:[^\s/@"'`;|]++@)++)""").finditer(text):
        if not match[1].startswith(("$", "{")) and "$(" not in match[1]:
            yield match.start(1), match.end(1) - 1


def private_keys(text: str) -> Iterator[Span]:
    """Only lines of base64, so that a header cannot hide what follows it."""
    line = r"(?=[a-z/]*+[A-Z0-9+])[A-Za-z0-9+/=]{12,}+|[A-Za-z0-9+/=]++(?=(?:\s|\\+[nr])*+-----END)"
    gap = r"(?:\s|\\++[nr])"
    for match in pattern(rf"PRIVATE KEY(?: BLOCK)?-----{gap}*+((?:{line})(?:{gap}++(?:{line}))*+)").finditer(text):
        yield match.span(1)


def password_hashes(text: str) -> Iterator[Span]:
    for match in pattern(r"\$(?:2[aby]|[156y]|apr1|argon2id?)\$[\w./$=,+]{20,}+").finditer(text):
        yield match.span()


def dotted_tokens(text: str) -> Iterator[Span]:
    for match in pattern(r"(?<!-)" + _DOTTED).finditer(text):
        yield match.span()


def long_words(text: str, is_fact: bool) -> Iterator[Span]:
    for match in pattern(r"(?<!:(?=/))(?<!:/(?=/))[\w+/-]{16,}+={0,2}").finditer(text):
        word, (start, end) = match[0], match.span()
        if word.islower() and word.replace("/", "").replace("-", "").replace("_", "").isalpha():
            continue
        at = start
        for part in word.split("/"):
            if part.startswith(_PREFIXES) and _is_token(part):
                yield at, at + len(part)
            at += len(part) + 1
        if len(word) < 24 or not looks_random(word):
            continue
        before = text[max(start - 40, 0) : start]
        folder, slash, _ = word.lstrip("/").partition("/")
        if (slash and len(folder) > 2 and (folder[1:].islower() or folder.isdigit())) or before.endswith((".", "~")):
            # A path holds ids. Only a webhook's is its own password.
            if "hook" in before + word and "://" in before and looks_random(last := word.rpartition("/")[2]):
                yield end - len(last), end
        elif not is_fact and not _is_public(word, before, text[end : end + 40]):
            yield start, end


def _is_token(word: str) -> bool:
    """Not `sk-learn-examples`, `npm_config_registry` or `ASIA-PACIFIC-REPORT`."""
    return any(len(run) >= 10 and not (run.isalpha() and run.islower()) for run in word.replace("_", "-").split("-"))


def _is_public(word: str, before: str, after: str) -> bool:
    label = (pattern(r"[\w-]+").findall(before) or [""])[-1]
    if kind_of(label) == FACT or label.startswith(("ssh-", "ecdsa-")) or is_address(word):
        return True
    if pattern(r"(?:\w+[-_])?(?:0x)?(?:[0-9a-fA-F]{32}|[0-9a-fA-F]{40}|[0-9a-fA-F]{64})").fullmatch(word):
        return not has_stem(label.lower())  # A commit, a digest or a transaction, far more often than a key.
    # An id such as Stripe's, a package's checksum, a file's name, or a script in disguise.
    return bool(
        pattern(r"[a-z]{2,6}_[A-Za-z0-9]{14,27}|sha\d+-.*").fullmatch(word)
        or pattern(r"""\.[a-z]{2,4}\b|["']? ?\| ?base64 [\w-]+ ?\| ?\w*sh\b""").match(after)
    )


def card_numbers(text: str) -> Iterator[Span]:
    grouped = r"(?:[3-6]\d|2[2-7])\d\d([ -]?)(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5})"
    for match in pattern(rf"(?<![\w./-])(?<!\d{{2}} (?=\d{{4}} )){grouped}(?![\w-]|\.\d)").finditer(text):
        digits = [int(digit) for digit in reversed(match[0]) if digit.isdigit()]
        luhn = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
        label = text[max(match.start() - 24, 0) : match.start()].rstrip("\"':= ").rpartition(" ")[2]
        is_named = text[match.start() - 2 : match.start()].strip("\"' ")[-1:] in (":", "=") and kind_of(label) == FACT
        if luhn % 10 == 0 and (len(digits) == 16 or digits[-1] == 3) and not is_named:
            yield match.span()


@cache
def _seed_words() -> frozenset[str]:
    from mnemonic import Mnemonic  # few texts need it

    return frozenset(Mnemonic("english").wordlist)


def seed_phrases(text: str) -> Iterator[Span]:
    """Twelve or more words in a row from BIP-39's list, also with commas or numbers between them."""
    for match in pattern(r"\b[a-z]{3,8}+(?:[ ,\n]{1,3}+(?:\d\d?[.)] ?)?[a-z]{3,8}+\b){11,}+").finditer(text):
        run: list[Span] = []
        for word in [*pattern(r"[a-z]+").finditer(text, *match.span()), None]:
            if word and word[0] in _seed_words():
                run.append(word.span())
                continue
            if len(run) >= _SEED_WORDS and len({text[start:end] for start, end in run}) > _SEED_WORDS // 2:
                yield run[0][0], run[-1][1]
            run = []
