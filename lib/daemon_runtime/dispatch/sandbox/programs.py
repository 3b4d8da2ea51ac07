"""What a sandbox must show for one program to start, wherever that is installed."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_DEEPEST_INTERPRETER = 4


def program_files(program: str, search_path: str, home: str, depth: int = 0) -> Iterator[str]:
    """The program, its package and its interpreter. A script or a link can lead only to another program."""
    real = Path(os.path.realpath(program))
    if depth > _DEEPEST_INTERPRETER or not real.is_file() or not os.access(real, os.X_OK):
        return
    yield program
    if "node_modules" in real.parts:
        yield str(Path(*real.parts[: real.parts.index("node_modules") + 1]))
    for folder in dict.fromkeys([Path(program).parent, real.parent]):
        prefix = folder.parent
        if (prefix / "pyvenv.cfg").is_file():
            yield str(prefix)
        # The libraries of an installation of its own, as pyenv, nvm and conda make them.
        elif folder.name == "bin" and prefix != Path(home):
            yield str(prefix / "lib")
    if interpreter := _interpreter(real, search_path):
        yield from program_files(interpreter, search_path, home, depth + 1)


def is_script(path: str) -> bool:
    return _first_line(path).startswith("#!")


def _first_line(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.readline(256))
    except OSError:
        return ""


def _interpreter(script: Path, search_path: str) -> str | None:
    line = _first_line(script)
    words = [word for word in line[2:].split() if not word.startswith("-")] if line.startswith("#!") else []
    if len(words) > 1 and words[0].endswith("/env"):
        return shutil.which(words[1], path=search_path)
    return words[0] if words and os.path.isabs(words[0]) and "\0" not in words[0] else None
