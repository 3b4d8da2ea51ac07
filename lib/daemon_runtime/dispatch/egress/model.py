"""How an agent reaches its model under each way of signing in. The credentials stay outside in all of them."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from msgspec import Struct

from daemon_runtime.base.environment import is_on
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.real_paths import user_home
from daemon_runtime.dispatch.egress.sign_ins import Authorize, ClaudeLogin, CloudSignIn
from daemon_runtime.mcp.model_providers import CLOUD_PREFIXES, MESSAGES_PATHS, PROVIDERS, Provider, chosen_providers
from daemon_runtime.policy.hosts import Destination, url_destination

CONFIG_FOLDER = "CLAUDE_CONFIG_DIR"
_KEY, _TOKEN, _LOGIN_TOKEN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"
OPENAI_KEYS = ("CODEX_API_KEY", "OPENAI_API_KEY")
KEY_VARIABLES = (_KEY, _TOKEN, _LOGIN_TOKEN, *OPENAI_KEYS, *(name for it in PROVIDERS for name in it.keys))
# A connection's argument, with the reason, where the proxy has refused a request and it only remains to record that.
REFUSED = "refused"

_STAND_IN = "held-outside-the-sandbox"
_CUSTOM_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_OPENAI_PATHS = r"/(responses(/compact)?|chat/completions|models(/\w[\w.-]*)?)"
# For the variables in providers' routes: the others that can stand for each, and the client's default.
_FALLBACKS = {
    "AWS_REGION": (["AWS_DEFAULT_REGION"], "us-east-1"),
    "CLOUD_ML_REGION": ([], "us-east5"),
    "ANTHROPIC_VERTEX_PROJECT_ID": (["GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"], ""),
    "ANTHROPIC_GOOGLE_CLOUD_PROJECT": (["GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"], ""),
    "ANTHROPIC_GOOGLE_CLOUD_LOCATION": ([], "global"),
}
_MULTI_REGION_HOSTS = {
    "//global-aiplatform.": "//aiplatform.",
    "//us-aiplatform.": "//aiplatform.us.rep.",
    "//eu-aiplatform.": "//aiplatform.eu.rep.",
}
# Where each cloud's tools keep their sign-in and their settings, in the user's home.
_CLOUD_FOLDERS = {"aws": ".aws", "google": ".config/gcloud", "azure": ".azure"}
_NAMES_A_SIGN_IN = re.compile(r"(_FILE|_APPLICATION_CREDENTIALS|_CERTIFICATE_PATH|_CONFIG|_CONFIG_DIR)$")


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


class ModelApi(Struct, frozen=True):
    """An API that the sandbox reaches at a port of its own, so that each request can be read."""

    routes: Mapping[str, BaseUrl]
    """By the paths that get the credentials, which could also open an account's files, batches and settings."""
    url_variable: str
    inside: Mapping[str, str]
    """The variables that let the client start without credentials."""
    authorize: Authorize | None = None


class ModelAccess(Struct, frozen=True):
    apis: tuple[ModelApi, ...] = ()
    sign_in_files: tuple[str, ...] = ()
    """They hold credentials, or name programs that run outside the sandbox to get some."""
    renews_login: bool = False
    """Whether `claude` is also run outside the sandbox."""


def config_folder(environ: Mapping[str, str], home: str) -> str:
    return os.path.realpath(environ.get(CONFIG_FOLDER) or os.path.join(home, ".claude"))


def model_access(environ: Mapping[str, str], claude: str | None = None) -> ModelAccess:
    """Without `claude` the program is unknown, and only APIs that the variables name are opened."""
    environ = {name: value.strip() for name, value in environ.items() if value.strip()}
    home, providers = user_home(environ), chosen_providers(environ)
    apis = [_of_provider(provider, environ) for provider in providers]
    files = [path for it in providers for path in _sign_in_files(it.cloud, environ, home)]
    keys = [name for name in (_KEY, _TOKEN) if name in environ] or [_LOGIN_TOKEN] * (_LOGIN_TOKEN in environ)
    login = None
    if not providers and (claude or keys or "ANTHROPIC_BASE_URL" in environ):
        inside = dict.fromkeys(keys, _STAND_IN)
        if claude and not keys:
            files.append(f"{config_folder(environ, home)}/.credentials.json")
            if tokens := (found := ClaudeLogin(files[-1], claude, environ)).tokens():
                login, inside = found, {_LOGIN_TOKEN: _STAND_IN}
                inside |= {"CLAUDE_CODE_SUBSCRIPTION_TYPE": plan} if (plan := tokens.subscription_type) else {}
        headers = _key_headers(environ, keys) | _custom_headers(environ)
        url = _base_url(environ, "ANTHROPIC_BASE_URL", "https://api.anthropic.com", headers)
        apis.append(ModelApi({MESSAGES_PATHS: url}, "ANTHROPIC_BASE_URL", inside, login))
    keys = [name for name in OPENAI_KEYS if name in environ]
    if not claude and (keys or "OPENAI_BASE_URL" in environ):
        url = _base_url(environ, "OPENAI_BASE_URL", "https://api.openai.com/v1", _key_headers(environ, keys[:1]))
        apis.append(ModelApi({_OPENAI_PATHS: url}, "OPENAI_BASE_URL", dict.fromkeys(keys, _STAND_IN)))
    files += filter(None, [environ.get("CLAUDE_CODE_CLIENT_KEY")])
    return ModelAccess(tuple(apis), tuple(map(os.path.abspath, files)), login is not None)


def _of_provider(provider: Provider, environ: Mapping[str, str]) -> ModelApi:
    keys, authorize = [name for name in provider.keys if name in environ][:1], None
    inside = {provider.switch: "1", provider.skip_variable: "1"}
    region = _setting(environ, "AWS_REGION") if provider.cloud == "aws" else ""
    if is_on(environ, provider.skip_variable):
        # A company's gateway signs in to the cloud, and may want a token of its own.
        keys = keys or [_TOKEN] * (_TOKEN in environ)
    elif not keys:
        # The library runs in `/`.
        named = {name: os.path.abspath(environ[name]) for name in _file_variables(provider.cloud, environ)}
        authorize = CloudSignIn(provider.cloud, provider.service, region, {**environ, **named})
    headers, routes = _key_headers(environ, keys) | _custom_headers(environ), {}
    # Vertex can have a region for each model.
    regions = [name for name in environ if name.startswith("VERTEX_REGION_") and provider.cloud == "google"]
    for settings in [environ, *({**environ, "CLOUD_ML_REGION": environ[name]} for name in regions)]:
        for paths, url in provider.routes.items():
            usual = "" if provider.url_variable in environ else _filled(url, settings)
            for host, actual in _MULTI_REGION_HOSTS.items():
                usual = usual.replace(host, actual)
            routes[_filled(paths, settings)] = _base_url(environ, provider.url_variable, usual, headers)
    # The client puts these in its paths and its models' names.
    names = [*re.findall(r"{(\w+)}", "".join(provider.routes)), *regions, *["AWS_REGION"] * bool(region)]
    inside |= {name: _setting(environ, name) for name in names}
    return ModelApi(routes, provider.url_variable, inside, authorize)


def _setting(environ: Mapping[str, str], name: str) -> str:
    others, default = _FALLBACKS.get(name, ([], ""))
    value = next(filter(None, map(environ.get, [name, *others])), default)
    if not re.fullmatch(r"\w[\w-]{0,99}", value, re.ASCII):
        raise InputError(f"{name} is needed for the model's address; set it, with only letters, digits and hyphens")
    return value


def _filled(template: str, environ: Mapping[str, str]) -> str:
    return re.sub(r"{(\w+)}", lambda found: _setting(environ, found[1]), template)


def _file_variables(cloud: str, environ: Mapping[str, str]) -> list[str]:
    return [name for name in environ if name.startswith(CLOUD_PREFIXES[cloud]) and _NAMES_A_SIGN_IN.search(name)]


def _sign_in_files(cloud: str, environ: Mapping[str, str], home: str) -> Iterator[str]:
    yield os.path.join(home, _CLOUD_FOLDERS[cloud])
    yield from (environ[name] for name in _file_variables(cloud, environ))


def _key_headers(environ: Mapping[str, str], variables: list[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name in variables:
        if not (environ[name].isascii() and environ[name].isprintable()):
            raise InputError(f"{name} holds a character that no header can; set it to the key alone")
        is_api_key = name.startswith("ANTHROPIC_") and name.endswith("_API_KEY")
        headers |= {"x-api-key": environ[name]} if is_api_key else {"authorization": f"Bearer {environ[name]}"}
    return headers


def _custom_headers(environ: Mapping[str, str]) -> dict[str, str]:
    lines = filter(None, map(str.strip, environ.get(_CUSTOM_HEADERS, "").splitlines()))
    found = [re.fullmatch(r"([\w-]+)\s*:\s*([ -~]*)", line, re.ASCII) for line in lines]
    if not all(found):
        raise InputError(f"{_CUSTOM_HEADERS} cannot be read; write each header as `Name: value`, on a line of its own")
    return {it[1].lower(): it[2] for it in found if it}


def _base_url(environ: Mapping[str, str], variable: str, usual: str, headers: Mapping[str, str]) -> BaseUrl:
    try:
        return BaseUrl.at(environ.get(variable, usual), headers)
    except ValueError:
        raise InputError(f"{variable} is not a plain URL; write it as https://api.example.org") from None
