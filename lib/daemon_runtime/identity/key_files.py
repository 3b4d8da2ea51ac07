"""Agents' private keys in the home: keys/<subject>/<thumbprint>.jwk.json."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from daemon_runtime.base.durable_files import flush_folder, flush_to_disk, hand_over
from daemon_runtime.base.errors import InputError
from daemon_runtime.home import Home
from daemon_runtime.identity.jwk import Bytes32, PublicKey
from daemon_runtime.store.schemas import name_digest

FOLDER = "keys"
SUFFIX = ".jwk.json"


class PrivateKey(msgspec.Struct, frozen=True):
    sub: str
    kid: str
    kty: str
    crv: str
    x: str
    y: str
    d: Bytes32

    def __repr__(self) -> str:
        return f"PrivateKey({self.sub!r}, {self.kid!r})"

    @property
    def public(self) -> PublicKey:
        return msgspec.convert(self, PublicKey, from_attributes=True)


def _folder_name(subject: str) -> str:
    # The digest tells apart the subjects that the readable part, or a file system that ignores case, would not.
    return f"{re.sub(r'[^A-Za-z0-9@_]+', '-', subject)[:64]}.{name_digest(subject)[:12]}"


def key_paths(home: Home, subject: str) -> dict[str, Path]:
    """The subject's files by thumbprint, newest first."""
    try:
        entries = [it for it in os.scandir(home.path / FOLDER / _folder_name(subject)) if it.name.endswith(SUFFIX)]
    except FileNotFoundError:
        return {}
    entries.sort(key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
    return {entry.name.removesuffix(SUFFIX): Path(entry.path) for entry in entries}


def load_key(path: Path) -> PrivateKey:
    """The key of a file in the home, once it is seen to be the private half of the key that the file is named for."""
    try:
        key = msgspec.json.decode(path.read_text("utf-8-sig"), type=PrivateKey)
        if key.public.thumbprint + SUFFIX == path.name and key.public.belongs_to(key.d):
            return key
    except (ValueError, RecursionError):
        pass
    raise InputError(f"{path} is damaged or misnamed; remove it, then run `grantgate key import` or `key mint`")


def save_key(home: Home, key: PrivateKey) -> Path:
    """Never overwrites: a file that is there already must hold this very key."""
    path = home.folder(FOLDER, _folder_name(key.sub)) / (key.public.thumbprint + SUFFIX)
    with suppress(FileExistsError):
        write_new(path, key)
    load_key(path)
    return path


def write_new(path: Path, value: object) -> None:
    """A private JSON file that appears whole or not at all. Raises FileExistsError."""
    from tempfile import NamedTemporaryFile  # gates only read

    with NamedTemporaryFile(dir=path.parent, prefix=".") as draft:
        draft.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        draft.flush()
        flush_to_disk(draft.fileno())
        hand_over(draft.fileno(), path.parent)
        os.link(draft.name, path)
    flush_folder(path.parent)
