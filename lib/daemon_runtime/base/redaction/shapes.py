"""Finds the secrets that give themselves away: vendors' tokens, random keys, hashes and card numbers."""

from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction.names import FACT, IN_A_NAME, has_stem, kind_of, pattern
from daemon_runtime.base.redaction.values import Span, is_address, looks_random, words_at

PREFIXES = (
    "sk-", "sk_", "rk_live_", "rk_test_", "whsec_", "ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-",
    "glrt-", "xoxa-", "xoxb-", "xoxp-", "xoxs-", "xapp-", "npm_", "pypi-AgE", "hf_", "gsk_", "xai-", "pplx-", "r8_",
    "AIza", "GOCSPX-", "AKIA", "ASIA", "shpat_", "shpss_", "sq0atp-", "sq0csp-", "lin_api_", "ntn_", "dckr_pat_",
    "glsa_", "sbp_", "PMAK-", "NRAK-", "ATATT", "xkeysib-", "xprv", "nsec1", "xoxc-", "xoxe-", "dop_v1_", "doo_v1_",
    "dapi", "tskey-", "figd_", "nfp_", "pul-", "rubygems_", "sntrys_", "sntryu_", "shpca_", "tvly-", "pcsk_", "lsv2_",
    "glc_", "gldt-", "glptt-", "AGE-SECRET-KEY-", "pscale_pw_", "pscale_tkn_", "sb_secret_", "nvapi-", "rnd_",
    "pat-na1-", "pat-eu1-",
)  # fmt: skip
_KEY_LINE = r"(?=[a-z/]*+[A-Z0-9+])[A-Za-z0-9+/=]{12,}+|[A-Za-z0-9+/=]++(?=(?:\s|\\+[nr])*+-----END)"
_KEY_GAP = r"(?:\s|\\++[nr])"
# What a shape begins with, and its pattern from there. The group is the secret.
MARKS = {
    "eyJ": r"(?<![\w-])(eyJ[\w-]{6,}+\.[\w-]{6,}+\.?[\w.-]*+)",
    **dict.fromkeys(["SG.", "ya29.", "hvs.", "hvb."], r"(?<![\w-])(\w++\.[\w.-]{20,}+)"),
    **dict.fromkeys(
        ["$2a$", "$2b$", "$2y$", "$1$", "$5$", "$6$", "$y$", "$apr1$", "$argon2i"], r"(\$\w++\$[\w./$=,+]{20,}+)"
    ),
    # Only lines of base64, so that a header cannot hide what follows it.
    "PRIVATE KEY": rf"PRIVATE KEY(?: BLOCK)?-----{_KEY_GAP}*+((?:{_KEY_LINE})(?:{_KEY_GAP}++(?:{_KEY_LINE}))*+)",
}
CARD_CUES = ("0000 0000", "0000-0000", "0" * 14)
# A random word is this long, and has such a run of letters and digits.
SHORTEST_RANDOM, SHORTEST_RUN = 24, 16
_IN_A_WORD = IN_A_NAME + "+/"


def marked_shapes(text: str, places: Sequence[int]) -> Iterator[Span]:
    reached = 0
    for at in places:
        shape = next((shape for mark, shape in MARKS.items() if text.startswith(mark, at)), None)
        if shape and at >= reached and (match := pattern(shape).match(text, at)):
            reached = match.end()
            yield match.span(1)


def vendor_tokens(text: str, places: Sequence[int]) -> Iterator[Span]:
    starts = [at for at in places if text.startswith(PREFIXES, at) and not (at and text[at - 1] in IN_A_NAME)]
    for start, end in words_at(text, starts, IN_A_NAME):
        # Not `sk-learn-examples`, `npm_config_registry` or `ASIA-PACIFIC-REPORT`.
        runs = text[start:end].replace("_", "-").split("-")
        if end - start >= 16 and any(len(run) >= 10 and not (run.isalpha() and run.islower()) for run in runs):
            yield start, end


def random_words(text: str, places: Sequence[int], is_fact: bool) -> Iterator[Span]:
    for start, end in words_at(text, places, _IN_A_WORD):
        if text[start - 1 : start + 1] == ":/":
            start += 1 + text.startswith("/", start + 1)
        end += text.startswith("=", end) + text.startswith("==", end)
        word, before = text[start:end], text[max(start - 40, 0) : start]
        if len(word) < SHORTEST_RANDOM:
            continue
        folder, slash, _ = word.lstrip("/").partition("/")
        if (slash and len(folder) > 2 and (folder[1:].islower() or folder.isdigit())) or before.endswith((".", "~")):
            continue  # A path holds ids.
        if slash and "://" in text[max(start - 200, 0) : start].rpartition(" ")[2] and "?" not in before:
            continue
        if not is_fact and _is_key(word, before, text[end : end + 40]):
            yield start, end


def _is_key(word: str, before: str, after: str) -> bool:
    digest = word.replace("_", "-").rpartition("-")[2].removeprefix("0x")
    is_digest = len(digest) in (32, 40, 64) and not digest.strip("0123456789abcdefABCDEF")
    if (is_digest and not (before and has_stem(before.lower()))) or not looks_random(word):
        return False
    if "CDEFGH" in word.upper():  # An alphabet.
        return False
    label = (pattern(r"[\w-]+").findall(before) or [""])[-1]
    if kind_of(label) == FACT or label.startswith(("ssh-", "ecdsa-")) or is_address(word):
        return False
    if is_digest:
        # A commit, a digest or a transaction, far more often than a key. So is that of `session:…` in a cache.
        return has_stem(label.lower()) and not before.endswith(f"{label}:")
    # An id such as Stripe's, a package's checksum, a file's name, or a script in disguise.
    return not (
        pattern(r"[a-z]{2,6}_[A-Za-z0-9]{14,27}|sha\d+-.*").fullmatch(word)
        or pattern(r"""\.[a-z]{2,4}\b|["']? ?\| ?base64 [\w-]+ ?\| ?\w*sh\b""").match(after)
    )


def card_numbers(text: str, places: Sequence[int]) -> Iterator[Span]:
    grouped = r"(?:[3-6]\d|2[2-7])\d\d([ -]?)(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5})"
    for at in places:
        if text[at - 1 : at].isalnum() or text[at] not in "23456":
            continue
        if match := pattern(rf"(?<![\w./-])(?<!\d{{2}} (?=\d{{4}} )){grouped}(?![\w-]|\.\d)").match(text, at):
            number = [int(digit) for digit in reversed(match[0]) if digit.isdigit()]
            luhn = sum(number[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in number[1::2])
            label = text[max(at - 24, 0) : at].rstrip("\"':= ").rpartition(" ")[2]
            is_named = text[at - 2 : at].strip("\"' ")[-1:] in (":", "=") and kind_of(label) == FACT
            if luhn % 10 == 0 and (len(number) == 16 or number[-1] == 3) and not is_named:
                yield match.span()
