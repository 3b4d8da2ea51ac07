"""How an agent reaches its model under each way of signing in, and which secrets can stay outside."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from msgspec import Struct

from daemon_runtime.base.environment import is_on
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.hosts import Destination, parse_destination, url_destination

_ANTHROPIC_URL = "https://api.anthropic.com"
# Where a login's token is renewed.
_LOGIN_HOST = "platform.claude.com"
_ANTHROPIC_SECRETS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_OPENAI_SECRETS = ("CODEX_API_KEY", "OPENAI_API_KEY")
KEY_VARIABLES = (*_ANTHROPIC_SECRETS, *_OPENAI_SECRETS)
# A connection's argument, with the reason, where the proxy has refused a request and it only remains to record that.
REFUSED = "refused"

_AWS_SIGN_IN = ("sts.amazonaws.com", "sts.{}.amazonaws.com", "oidc.{}.amazonaws.com", "portal.sso.{}.amazonaws.com")
_GOOGLE_SIGN_IN = ("oauth2.googleapis.com", "sts.googleapis.com", "iamcredentials.googleapis.com")
_GOOGLE_PREFIXES = ("GOOGLE_", "GCLOUD_", "CLOUDSDK_", "CLOUD_ML_", "VERTEX_")


class _Provider(Struct, frozen=True):
    url_variable: str
    hosts: tuple[str, ...]
    """`{}` is a region or a resource."""
    places: str
    """Matches the variables that name those."""
    usual_place: str
    prefixes: tuple[str, ...]


def _aws(url_variable: str, *hosts: str) -> _Provider:
    places = "AWS_REGION|AWS_DEFAULT_REGION|ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION"
    return _Provider(url_variable, (*hosts, *_AWS_SIGN_IN), places, "us-east-1", ("AWS_",))


def _google(url_variable: str, host: str) -> _Provider:
    return _Provider(
        url_variable, (host, *_GOOGLE_SIGN_IN), "CLOUD_ML_REGION|VERTEX_REGION_.*", "us-east5", _GOOGLE_PREFIXES
    )


# By what follows CLAUDE_CODE_USE_.
_PROVIDERS = {
    "BEDROCK": _aws("ANTHROPIC_BEDROCK_BASE_URL", "bedrock-runtime.{}.amazonaws.com", "bedrock.{}.amazonaws.com"),
    "MANTLE": _aws("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "bedrock-mantle.{}.api.aws"),
    "ANTHROPIC_AWS": _aws("ANTHROPIC_AWS_BASE_URL", "aws-external-anthropic.{}.api.aws"),
    "VERTEX": _google("ANTHROPIC_VERTEX_BASE_URL", "{}-aiplatform.googleapis.com"),
    "ANTHROPIC_GOOGLE_CLOUD": _google("ANTHROPIC_GOOGLE_CLOUD_BASE_URL", "claude.googleapis.com"),
    "FOUNDRY": _Provider(
        "ANTHROPIC_FOUNDRY_BASE_URL", ("{}.services.ai.azure.com", "login.microsoftonline.com"),
        "ANTHROPIC_FOUNDRY_RESOURCE", "", ("AZURE_",),
    ),
}  # fmt: skip
_MULTI_REGION_HOSTS = {
    "global-aiplatform.googleapis.com": "aiplatform.googleapis.com",
    "us-aiplatform.googleapis.com": "aiplatform.us.rep.googleapis.com",
    "eu-aiplatform.googleapis.com": "aiplatform.eu.rep.googleapis.com",
}


class BaseUrl(Struct, frozen=True):
    """A base URL, with the credentials that are added to requests for it."""

    to: Destination
    is_tls: bool
    prefix: str
    headers: Mapping[str, str]

    @classmethod
    def at(cls, url: str, headers: Mapping[str, str]) -> "BaseUrl":
        parts = urlsplit(url)
        return cls(url_destination(url), parts.scheme == "https", parts.path.rstrip("/"), headers)

    def __repr__(self) -> str:
        return f"BaseUrl({self.to})"


class KeyedApi(Struct, frozen=True):
    """A model's API whose key stays outside."""

    upstream: BaseUrl
    paths: str
    """Matches the paths that get the key, which could also open an account's files, batches and settings."""
    url_variable: str
    secret_variables: tuple[str, ...]
    """The client will not start without them, so they get stand-ins."""


class ModelAccess(Struct, frozen=True):
    apis: tuple[KeyedApi, ...] = ()
    hosts: frozenset[Destination] = frozenset()
    """What a client that signs its own requests may connect to."""
    variables: tuple[str, ...] = ()
    """The names that such a client needs."""


def model_access(environ: Mapping[str, str], *, claude: bool = True) -> ModelAccess:
    """With `claude` false, the program is unknown, and only APIs that the variables name are opened."""
    environ = {name: value.strip() for name, value in environ.items() if value.strip()}
    switches = [name for name in environ if name.startswith("CLAUDE_CODE_USE_") and is_on(environ, name)]
    providers = [it for name, it in _PROVIDERS.items() if f"CLAUDE_CODE_USE_{name}" in switches]
    apis, hosts, prefixes = [], set[Destination](), list[str]()
    for provider in providers:
        hosts.update(_provider_hosts(provider, environ))
        prefixes += (*provider.prefixes, "CLAUDE_CODE_USE_", "CLAUDE_CODE_SKIP_", "ANTHROPIC_")
    if not providers and (api := _anthropic(environ)):
        apis.append(api)
    elif not providers and (claude or "ANTHROPIC_BASE_URL" in environ):
        hosts |= {_base_url(environ, "ANTHROPIC_BASE_URL", _ANTHROPIC_URL), Destination(_LOGIN_HOST, 443)}
        prefixes.append("ANTHROPIC_BASE_URL")
    if not claude and (api := _openai(environ)):
        apis.append(api)
    elif not claude and "OPENAI_BASE_URL" in environ:
        hosts.add(_base_url(environ, "OPENAI_BASE_URL"))
        prefixes.append("OPENAI_BASE_URL")
    needed = (name for name in environ if name.startswith(tuple(prefixes)) and name not in KEY_VARIABLES)
    return ModelAccess(tuple(apis), frozenset(hosts), tuple(needed))


def _anthropic(environ: Mapping[str, str]) -> KeyedApi | None:
    key, token, login = _ANTHROPIC_SECRETS
    names = [name for name in (key, token) if name in environ] or [name for name in (login,) if name in environ]
    if not names:
        return None
    headers = dict(_secret_header(environ, name, "x-api-key" if name == key else "authorization") for name in names)
    paths = r"/v1/(messages(/count_tokens)?|models(/\w[\w.-]*)?)"
    return _keyed(environ, "ANTHROPIC_BASE_URL", _ANTHROPIC_URL, paths, headers, names)


def _openai(environ: Mapping[str, str]) -> KeyedApi | None:
    if not (names := [name for name in _OPENAI_SECRETS if name in environ]):
        return None
    headers = dict([_secret_header(environ, names[0], "authorization")])
    paths = r"/(responses(/compact)?|chat/completions|models(/\w[\w.-]*)?)"
    return _keyed(environ, "OPENAI_BASE_URL", "https://api.openai.com/v1", paths, headers, names)


def _secret_header(environ: Mapping[str, str], variable: str, header: str) -> tuple[str, str]:
    if not (environ[variable].isascii() and environ[variable].isprintable()):
        raise InputError(f"{variable} holds a character that no header can; set it to the key alone")
    return header, ("Bearer " if header == "authorization" else "") + environ[variable]


def _keyed(
    environ: Mapping[str, str], variable: str, usual: str, paths: str, headers: Mapping[str, str], names: list[str]
) -> KeyedApi:
    _base_url(environ, variable, usual)
    return KeyedApi(BaseUrl.at(environ.get(variable, usual), headers), paths, variable, tuple(names))


def _base_url(environ: Mapping[str, str], variable: str, usual: str = "") -> Destination:
    try:
        return url_destination(environ.get(variable, usual))
    except ValueError:
        raise InputError(f"{variable} is not a plain URL; write it as https://api.example.org") from None


def _provider_hosts(provider: _Provider, environ: Mapping[str, str]) -> Iterator[Destination]:
    if provider.url_variable in environ:
        yield _base_url(environ, provider.url_variable)
    places = {name: value for name, value in environ.items() if re.fullmatch(provider.places, name)}
    for name, place in places.items():
        if not re.fullmatch("[A-Za-z0-9-]{1,50}", place):
            raise InputError(f"{name} cannot be part of a host's name; use only letters, digits and hyphens")
    for place in {*places.values(), provider.usual_place}:
        for host in (host.format(place) for host in provider.hosts if place or "{}" not in host):
            yield parse_destination(_MULTI_REGION_HOSTS.get(host, host), 443)
