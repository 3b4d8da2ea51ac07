import click

from daemon_runtime.dispatch.wrap import wrap_text


@click.command()
@click.argument("file", help="An MCP config. It is left as it is.")
@click.option("--agent", metavar="SUB", required=True, help="The agent, as its grant names it.")
@click.option("--grant-id", metavar="ID", help="Count only this one of its grants.")
def app(file: str, agent: str, grant_id: str | None) -> None:
    """Print the config with every server behind a proxy, for any MCP client. Built-in tools are not covered."""
    print(wrap_text(file, agent, grant_id=grant_id).rstrip("\n"))
