"""Reads the text files that people hand us."""

import sys
from pathlib import Path

from daemon_runtime.base.errors import InputError

MOST_BYTES = 64 << 20


def read_text(path: str | Path) -> str:
    """UTF-8, with or without a byte-order mark. `-` is standard input."""
    try:
        with open(
            sys.stdin.fileno() if str(path) == "-" else path, encoding="utf-8-sig", closefd=str(path) != "-"
        ) as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its name and permissions") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    if len(text) > MOST_BYTES:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20} MiB; split it")
    return text
