"""Keeps secrets out of what is recorded or shown, and leaves all else in.

`names` and `values` judge a name and what it holds. `labels`, `commands`, `programs` and `shapes` find secrets in text,
and `text` masks them. `arguments` masks a call's arguments, `summary` fits them into a record, and `command_list` does
the same for a shell's commands.

This is on the path of every call, so each pattern stands behind a quicker test, and is compiled only once that passes.
Patterns are possessive or bounded, so that time stays linear in the input.
"""

from daemon_runtime.base.redaction.arguments import mask_keys
from daemon_runtime.base.redaction.names import is_sensitive
from daemon_runtime.base.redaction.summary import SUMMARY_BYTES, Redacted, summarize
from daemon_runtime.base.redaction.text import CUT, MASK, redact_text, shorten

__all__ = [
    "CUT",
    "MASK",
    "SUMMARY_BYTES",
    "Redacted",
    "is_sensitive",
    "mask_keys",
    "redact_text",
    "shorten",
    "summarize",
]
