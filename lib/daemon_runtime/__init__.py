"""Decide which tools an agent may call, and record every call.

    with Gate() as gate:
        ticket = gate.authorize("wallet", "send", {"amount_sats": 1000})
        if ticket.allowed:
            ...
            gate.finish(ticket, "ok")

Names load on first use, so that the proxy can start its server before it pays for any import.
"""

from importlib import import_module

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from daemon_runtime.admin.grants.registry import restore_grant as restore_grant
    from daemon_runtime.admin.grants.registry import revoke_grant as revoke_grant
    from daemon_runtime.admin.grants.registry import suspend_grant as suspend_grant
    from daemon_runtime.base.errors import GrantgateError as GrantgateError
    from daemon_runtime.dispatch.admission import Refused as Refused
    from daemon_runtime.dispatch.run import RunResult as RunResult
    from daemon_runtime.dispatch.run import run_agent as run_agent
    from daemon_runtime.dispatch.run import run_agent_async as run_agent_async
    from daemon_runtime.dispatch.sdk import sdk_options as sdk_options
    from daemon_runtime.dispatch.wrap import wrap_config as wrap_config
    from daemon_runtime.gate.gate import Gate as Gate
    from daemon_runtime.gate.gate import Ticket as Ticket
    from daemon_runtime.grant_checker import AgentGrant as AgentGrant
    from daemon_runtime.grant_checker import GrantChecker as GrantChecker
    from daemon_runtime.grant_checker import check_param_constraints as check_param_constraints
    from daemon_runtime.identity.tokens import issue_run_token as issue_run_token
    from daemon_runtime.policy.decision import Decision as Decision
    from daemon_runtime.store.backends import open_store as open_store
    from daemon_runtime.store.protocol import EntityStore as EntityStore
    from daemon_runtime.store.schemas import check_schemas as check_schemas
    from daemon_runtime.store.schemas import register_schemas as register_schemas

_MODULES = {
    "AgentGrant": "grant_checker",
    "Decision": "policy.decision",
    "EntityStore": "store.protocol",
    "Gate": "gate.gate",
    "GrantChecker": "grant_checker",
    "GrantgateError": "base.errors",
    "Refused": "dispatch.admission",
    "RunResult": "dispatch.run",
    "Ticket": "gate.gate",
    "check_param_constraints": "grant_checker",
    "check_schemas": "store.schemas",
    "issue_run_token": "identity.tokens",
    "open_store": "store.backends",
    "register_schemas": "store.schemas",
    "restore_grant": "admin.grants.registry",
    "revoke_grant": "admin.grants.registry",
    "run_agent": "dispatch.run",
    "run_agent_async": "dispatch.run",
    "sdk_options": "dispatch.sdk",
    "suspend_grant": "admin.grants.registry",
    "wrap_config": "dispatch.wrap",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
