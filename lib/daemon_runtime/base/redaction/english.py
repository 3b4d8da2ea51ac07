"""Tells the words that speak of a secret from those that may be one: `incorrect` is no password, `swordfish` may be."""

from daemon_runtime.base.redaction.names import words_of

# What a setting, a type or a keyword may be, where a secret could stand too.
SETTINGS = words_of(
    "true false null none nil undefined yes no on off str string text varchar int bytes bool boolean any optional"
    " required await new not missing invalid expired incorrect unknown expected bearer basic digest oauth oauth2 oidc"
    " saml ldap include omit same-origin inherit read write auto enabled disabled prompt redacted hidden masked empty"
    " pending approved denied granted"
)
JOINING = words_of("the a an to of for and or is was are with in on at by that this please your my our it as if from")
_COMMON = words_of(
    "about above absent account accounts admins again already also always another attempt attempts available before"
    " below better blank both broken cannot change changes check checks complex correct could current database default"
    " different does down each easy either else email emails enough enter error errors every expire expires expiry"
    " failure fails feature field fields file files fine first flow form forgot forgotten found gone good group guest"
    " hash hashes have here hint history input inside instead issue just known last later leak length like link links"
    " list login logic logout long longer made manager managers match matches member method might mine mismatch module"
    " more much must needs never next okay once only other otherwise over owner page policies policy present private"
    " problem public ready recovery request requests reset resets reuse right rotate rule rules safe same screen secure"
    " send sent server service short shorter should shown simple since some somewhere soon status still stolen storage"
    " store strength strong stronger support sure system that their them then there these they those today token"
    " tomorrow twice under unique unsafe insecure unset until update updates user username users valid value vault very"
    " viewer editor weak were what whatever when where which will within without work works would written wrong"
    " yesterday yours mandatory necessary temporary obsolete plaintext cleartext elsewhere identical random auth"
    " monday tuesday wednesday thursday friday saturday sunday characters requirements settings entry access stale"
    " numeric alphanumeric second third final"
)
_ENDINGS = ("ed", "ing", "ly", "tion", "tions", "sion", "able", "ible", "ive", "ous", "ity", "ment", "ness", "less")


def is_common(word: str) -> bool:
    lower = word.lower()
    if lower in _COMMON or lower in SETTINGS or lower in JOINING:
        return True
    # Longer ones are several words run together, as passwords are.
    return lower.endswith(_ENDINGS) and lower.replace("-", "").isalpha() and len(lower.rpartition("-")[2]) < 15
