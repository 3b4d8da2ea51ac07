"""The names of our environment variables. Imports nothing heavy: the proxy needs it before its server starts."""

from collections.abc import Container, Iterable, Mapping

HOME = "GRANTGATE_HOME"
STORE = "GRANTGATE_STORE"
NEOTOMA_URL = "NEOTOMA_BASE_URL"
NEOTOMA_TOKEN = "NEOTOMA_BEARER_TOKEN"
SUBJECT = ("AGENT_SUB", "ATELES_AGENT_SUB")
GRANT_ID = ("GRANT_ID", "ATELES_AGENT_GRANT_ID")
OPERATOR = "OPERATOR_ID"
RUN_ID = "GRANTGATE_RUN_ID"
RUN_TOKEN = "GRANTGATE_RUN_TOKEN"
# The JSON of `--only`.
ONLY = "GRANTGATE_ONLY"
OPERATOR_TOKEN = "GRANTGATE_OPERATOR_TOKEN"
CONSENT_TIMEOUT = "GRANTGATE_CONSENT_TIMEOUT"
POLICY_MAX_AGE = "GRANTGATE_POLICY_MAX_AGE"
ALLOW_HTTP = "GRANTGATE_ALLOW_PLAIN_HTTP"
# No other home spends this one's budgets, so Neotoma need not be told of them.
SINGLE_HOME = "GRANTGATE_SINGLE_HOME"
# Set by the dispatcher, to the run's id, for `claude` and all that it starts.
DISPATCHED = "GRANTGATE_DISPATCHED"
# Set by the dispatcher for one proxy alone: what it shows to be handed its server's entry.
TICKET = "GRANTGATE_TICKET"
# Set by the dispatcher, to `off`, for the gates of an enforced run that is not confined. Their records say so.
SANDBOX = "GRANTGATE_SANDBOX"
# Set by the dispatcher for a command that it runs: the path of its config of gated servers.
MCP_CONFIG = "GRANTGATE_MCP_CONFIG"
# Set by the proxy for its server: "<device>:<inode>" of the pipe that carries the checked calls.
PROXIED_STDIN = "GRANTGATE_PROXIED_STDIN"
# And the name under which it checks them.
PROXIED_SERVER = "GRANTGATE_PROXIED_SERVER"

EMBEDDED = "embedded"

IDENTITY = (*SUBJECT, *GRANT_ID, OPERATOR, RUN_ID, RUN_TOKEN, ONLY)
_POSTGRES_CREDENTIALS = ("PGPASSWORD", "PGPASSFILE")
# All that changes whose policy a gate enforces, or where it finds it.
SETTINGS = (
    *IDENTITY, HOME, STORE, NEOTOMA_URL, NEOTOMA_TOKEN, ALLOW_HTTP, CONSENT_TIMEOUT, POLICY_MAX_AGE,
    SINGLE_HOME, *_POSTGRES_CREDENTIALS,
)  # fmt: skip


def is_on(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def store_credentials(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables of `environ` that open the store, or answer its prompts."""
    names = [NEOTOMA_TOKEN, OPERATOR_TOKEN]
    store = environ.get(STORE, "").strip().lower()
    if store != EMBEDDED:
        names.append(STORE)
    if store.startswith("postgres"):
        names += _POSTGRES_CREDENTIALS
    return {name: environ[name] for name in names if environ.get(name)}


def without_store_credentials(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` less the store's credentials, under their own names or copied to others."""
    credentials = store_credentials(environ)
    return without(environ, credentials, credentials.values())


def without(environ: Mapping[str, str], names: Container[str], secrets: Iterable[str]) -> dict[str, str]:
    """`environ` less these names, and less every variable that holds one of these values."""
    # A short value may equal an unrelated setting by chance.
    secrets = [value for value in secrets if len(value) >= 12]
    return {
        name: value
        for name, value in environ.items()
        if name not in names and not any(secret in value for secret in secrets)
    }
