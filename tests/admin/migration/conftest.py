import hashlib
import itertools
import json
import time

import pytest
from click.testing import CliRunner

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import summarize
from daemon_runtime.store.protocol import GRANT
from grantgate.commands.migrate import app
from tests.benchmarks._measure import made_up_record
from tests.support.host import AGENT


class Migration:
    """`grantgate migrate` in this process, on a host whose history the test writes."""

    def __init__(self, host):
        self.host = host
        self._numbers = itertools.count()

    def run(self, *arguments, status=0):
        result = CliRunner().invoke(app, [*map(str, arguments)], env=self.host.env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, **options):
        return [json.loads(line) for line in self.run(*arguments, "--json", **options).stdout.splitlines()]

    def called(self, target, *calls, sub=AGENT, ago=60, **fields):
        """Records calls that ran, with summaries as the gate makes them."""
        server, _, tool = target.partition(":")
        records = []
        for arguments in calls or [{}]:
            encoded, number = canonical(arguments), next(self._numbers)
            shared = {"mcp_server": server, "args_digest": hashlib.sha256(encoded).hexdigest()}
            shared["kind"] = "builtin" if server == "builtin" else "tool"
            at = time.time() - ago + number / 1e6
            records.append(made_up_record(number, at, sub, tool, summarize(arguments, encoded).text, **shared | fields))
        with self.host.store() as store:
            store.deliver(records)

    def define(self, tools, sub=AGENT):
        path = self.host.folder / f"{sub}.md"
        path.write_text(f"---\naauth_sub: {sub}\ntools: {json.dumps(tools)}\n---\n")
        return path

    def grants(self):
        with self.host.store() as store:
            return {entity.entity_id: entity.snapshot for entity in store.entities(GRANT)}

    def capabilities(self):
        (grant,) = self.grants().values()
        return grant["capabilities"]

    def status(self, sub=AGENT):
        return self.json("status", sub)[0]

    def allows(self, target, arguments=None, sub=AGENT):
        server, _, tool = target.partition(":")
        kind = "builtin" if server == "builtin" else "tool"
        return self.host.gate(sub).authorize(server, tool, arguments, kind=kind).allowed


@pytest.fixture
def migrate(host):
    return Migration(host)
