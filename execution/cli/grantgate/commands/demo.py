from pathlib import Path

import click


@click.command()
def app() -> None:
    """Watch a real MCP client call a real MCP server through the proxy. Your own home and store are not touched."""
    import asyncio
    from tempfile import TemporaryDirectory

    from grantgate.demo.story import DemoStory

    with TemporaryDirectory(prefix="grantgate-demo-", ignore_cleanup_errors=True) as folder:
        asyncio.run(DemoStory(Path(folder)).tell())
