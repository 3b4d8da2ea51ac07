from typing import Annotated

import typer

from daemon_runtime.dispatch.wrap import wrap_text
from grantgate.shell import new_app

app = new_app()


@app.command()
def wrap(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An MCP config. It is left as it is.")],
    agent: Annotated[str, typer.Option(metavar="SUB", help="The agent, as its grant names it.")],
    grant_id: Annotated[str | None, typer.Option(metavar="ID", help="Count only this one of its grants.")] = None,
) -> None:
    """Print the config with every server behind a proxy, for any MCP client. Built-in tools are not covered."""
    print(wrap_text(file, agent, grant_id=grant_id).rstrip("\n"))
