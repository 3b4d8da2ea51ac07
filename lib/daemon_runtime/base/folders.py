"""What a folder holds, for the rules that must know what a search would meet."""

import os
from collections.abc import Iterator


def walk(path: str) -> Iterator[str]:
    """Every file at or below `path`. Links to folders are not entered, as searches do not enter them."""
    if os.path.lexists(path) and not os.path.isdir(path):
        yield path
    for folder, _, names in os.walk(path):
        prefix = folder.rstrip("/") + "/"
        yield from (prefix + name for name in names)
