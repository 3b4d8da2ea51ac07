"""Which store a process uses. An empty store makes everyone permissive, so none is ever chosen by accident."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec import Struct

from daemon_runtime.base import environment
from daemon_runtime.base.environment import EMBEDDED
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.home import Home, write_atomically

FOLLOWS = "follows"
_NEOTOMA_SCHEMES = ("http", "https")


class StoreLocation(Struct, frozen=True):
    home: Home
    url: str
    """Without credentials: fit to print and to store."""
    secret_url: str | None = None
    """As it was given. None for a process that only follows its home's copy."""
    environ: Mapping[str, str] = {}
    """Where a back end finds its token and its settings."""

    def __repr__(self) -> str:
        return f"StoreLocation({self.url!r})"

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def is_remote(self) -> bool:
        return self.url != EMBEDDED

    @property
    def is_neotoma(self) -> bool:
        return self.scheme in _NEOTOMA_SCHEMES

    @property
    def has_credentials(self) -> bool:
        return self.secret_url is not None

    def require_credentials(self) -> None:
        if not self.has_credentials:
            names = f"{environment.NEOTOMA_URL} and {environment.NEOTOMA_TOKEN}"
            needed = names if self.is_neotoma else environment.STORE
            raise StoreError(f"this home follows {self.url} and this process has no credentials for it; set {needed}")

    def remember(self) -> None:
        """Makes this the store of every process in the home that names none."""
        if followed(self.home) != self.url:
            try:
                write_atomically(self.home.folder() / FOLLOWS, self.url.encode() + b"\n")
            except OSError as error:
                raise StoreError(f"cannot write to {self.home.path} ({error.strerror}); make it writable") from error


def followed(home: Home) -> str | None:
    try:
        return (home.path / FOLLOWS).read_text("utf-8-sig", "replace").strip() or None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(f"cannot read {home.path} ({error.strerror}); run as the user who owns it") from error


def locate(environ: Mapping[str, str], home: Home | None = None) -> StoreLocation:
    home = home or Home.from_environment(environ)
    named, neotoma, token = (
        environ.get(name, "").strip()
        for name in (environment.STORE, environment.NEOTOMA_URL, environment.NEOTOMA_TOKEN)
    )
    if named or neotoma:
        return location_of(named or neotoma, environ, home)
    if token:
        raise InputError(f"{environment.NEOTOMA_TOKEN} is set without {environment.NEOTOMA_URL}; set both, or neither")
    remembered = followed(home)
    if remembered in (None, EMBEDDED):
        return StoreLocation(home, EMBEDDED, EMBEDDED, environ)
    return StoreLocation(home, str(remembered), None, environ)


def location_of(url: str, environ: Mapping[str, str], home: Home) -> StoreLocation:
    if url.lower() == EMBEDDED:
        return StoreLocation(home, EMBEDDED, EMBEDDED, environ)
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if parts is None or not parts.scheme or "://" not in url:
        # The value is not repeated: it may hold a password.
        raise InputError(
            "the store's address is not a URL; write `embedded`, https://HOST or postgresql://HOST/DATABASE"
        )
    if "@" in parts.path + parts.fragment or "@" in parts.query.partition("=")[0]:
        raise InputError("the store's address has a stray @; write / ? # @ in its password as %2F %3F %23 %40")
    # libpq also takes its address from the query, beside its secrets.
    address = "&".join(pair for pair in parts.query.split("&") if pair.partition("=")[0] in ("host", "port", "dbname"))
    public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"
    public += f"?{address}" if address else ""
    lacks_token = parts.scheme in _NEOTOMA_SCHEMES and not environ.get(environment.NEOTOMA_TOKEN, "").strip()
    return StoreLocation(home, public, None if lacks_token else url, environ)
