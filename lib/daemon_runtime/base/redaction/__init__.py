"""Keeps secrets out of what is recorded or shown, and leaves all else in.

`names`, `english` and `values` judge a name and what it holds, and `syntax` reads a value.
`text` masks what these find:

- `labels`, with `prose` and `tables`: a secret that a name points out.
- `commands`, with `programs` and `unknown_programs`, `calls` and `urls`: one that its place points out.
- `shapes` and `seed_phrases`: one that gives itself away.

`arguments`, with `fields`, masks a call's arguments, `summary` fits them into a record, and `command_list` does the
same for a shell's commands.

This is on the path of every call. So one pass looks for the cues of all finders, each looks only where its own occur,
and a pattern is compiled only once it is needed. Patterns are possessive or bounded, so that time stays linear.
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
