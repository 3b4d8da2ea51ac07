"""Prints a cloud's current credentials as JSON, found as its own library finds them.

It is a program of its own because those libraries read the process's variables, and are slow to load.
"""

import json
import sys


def _aws() -> list[str | None]:
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    if (credentials := Session().get_credentials()) is None:
        raise NoCredentialsError
    frozen = credentials.get_frozen_credentials()
    return [frozen.access_key, frozen.secret_key, frozen.token]


def _google() -> dict[str, str]:
    import google.auth
    from google.auth.transport.requests import Request

    credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    headers: dict[str, str] = {}
    credentials.before_request(Request(), "POST", "", headers)  # type: ignore[no-untyped-call]
    return headers


def _azure() -> dict[str, str]:
    from azure.identity import DefaultAzureCredential

    token = DefaultAzureCredential().get_token("https://cognitiveservices.azure.com/.default").token
    return {"authorization": f"Bearer {token}"}


if __name__ == "__main__":
    try:
        print(json.dumps({"aws": _aws, "google": _google, "azure": _azure}[sys.argv[1]]()))
    except Exception as error:
        # Its text may quote a secret, and the agent is told the cause.
        print(type(error).__name__)
        sys.exit(1)
