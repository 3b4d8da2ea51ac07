"""`parquet-mcp FOLDER`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.terminal import printable


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="parquet-mcp",
        description="Serve a folder of Parquet files over MCP on stdio, under the grant of AGENT_SUB.",
        epilog="example: AGENT_SUB=heron@example.org parquet-mcp /srv/tables",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="holds <table>.parquet for each table")
    parser.add_argument(
        "--server-name", default="parquet", metavar="NAME", help="the <server> of tool:<server>:<tool> (%(default)s)"
    )
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        if find_spec("pyarrow") is None:
            raise InputError("this server needs the package pyarrow; install grantgate with its `parquet` extra")
        from parquet_mcp.folder import Folder
        from parquet_mcp.server import new_server

        new_server(Folder(options.folder.expanduser()), options.server_name).run()
    except GrantgateError as error:
        print(f"parquet-mcp: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
