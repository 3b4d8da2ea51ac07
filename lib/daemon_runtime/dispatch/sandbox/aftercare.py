"""What is done for git once a sandbox has ended: by the dispatcher, or by its watchdog if that was killed."""

import json
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from daemon_runtime.dispatch.sandbox.repositories import WrittenFolders
from daemon_runtime.dispatch.sandbox.tracked_files import GitIndex

_SUFFIX = ".aftercare"


class Aftercare(Struct, frozen=True):
    written: WrittenFolders
    indexes: list[GitIndex]

    def leave_in(self, folder: Path) -> Path:
        """For `do_left`. Only the standard library's JSON can hold a path that is not UTF-8."""
        (path := folder / f"{os.urandom(8).hex()}{_SUFFIX}").write_text(json.dumps(msgspec.to_builtins(self)))
        return path

    def do(self) -> list[str]:
        """Returns what to tell the operator."""
        return [*self.written.disarm(), *filter(None, (index.restore() for index in self.indexes))]


def do_left(folder: str) -> None:
    for path in Path(folder).glob(f"*{_SUFFIX}"):
        msgspec.convert(json.loads(path.read_text()), Aftercare).do()
