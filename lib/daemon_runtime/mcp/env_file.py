"""An entry's `envFile`."""

from io import StringIO

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.text_files import read_text


def read_env_file(path: str) -> dict[str, str]:
    """Values are taken as written: a file in the project must not draw other secrets in through `${NAME}`."""
    from dotenv.parser import parse_stream

    variables = {}
    for binding in parse_stream(StringIO(read_text(path))):
        if binding.error or "=" in (binding.key or ""):
            raise InputError(f"{path}:{binding.original.line}: this `envFile` cannot be read; write NAME=VALUE lines")
        if binding.key and binding.value is not None:
            variables[binding.key] = binding.value
    return variables
