"""Which names a server may have. Imports nothing heavy: the proxy needs it before its server starts."""

from daemon_runtime.base.errors import InputError


def check_server_name(name: str) -> None:
    if not name or name != name.strip() or ":" in name or "*" in name or not name.isprintable():
        raise InputError(f"{name!r} cannot name a server; choose a name without a colon, a star or outer spaces")
