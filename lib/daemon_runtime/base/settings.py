"""The settings that are read from the environment, with their defaults."""

from collections.abc import Mapping

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import AmbiguousDuration, parse_duration

DEFAULT_MAX_AGE = 15 * 60
DEFAULT_CONSENT_TIMEOUT = 120


def seconds_setting(environ: Mapping[str, str], name: str, default: float) -> float:
    """A positive number of seconds, or a duration such as 15m."""
    if not (text := environ.get(name, "").strip()):
        return default
    try:
        if (seconds := parse_duration(text + "s" if text[-1].isdigit() else text)) > 0:
            return seconds
    except AmbiguousDuration as error:
        raise InputError(f"{name}: {error}") from None
    except InputError:
        pass
    raise InputError(f"{name} cannot be {text!r}; set it to a number of seconds above 0, such as {default:.0f}")


def policy_max_age(environ: Mapping[str, str]) -> float:
    return seconds_setting(environ, environment.POLICY_MAX_AGE, DEFAULT_MAX_AGE)


def consent_timeout(environ: Mapping[str, str]) -> float:
    return seconds_setting(environ, environment.CONSENT_TIMEOUT, DEFAULT_CONSENT_TIMEOUT)
