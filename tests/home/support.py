import shutil

from daemon_runtime import Gate
from daemon_runtime.admin.home.backup import back_up
from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.verify import verify
from daemon_runtime.store.protocol import GRANT, Change, RecordQuery
from tests.support.host import AGENT
from tests.support.unchecked import commit

TWO_PAYMENTS = {"op": "tool:bank:pay", "limits": [{"calls": 2, "per": "24h"}]}


def remove(folder):
    """At one instant, since running gates go on making files in it."""
    shutil.rmtree(folder.rename(folder.with_name("removed")), ignore_errors=True)


def cut_to(share):
    def cut(path):
        with path.open("r+b") as file:
            file.truncate(int(path.stat().st_size * share))

    return cut


HARMS = {
    "removed": lambda path: path.unlink(),
    "emptied": cut_to(0),
    "cut": cut_to(0.999),
    "overwritten": lambda path: path.write_bytes(b"junk" * 4096),
}


def call(gate, tool):
    """The decision's code."""
    ticket = gate.authorize("bank", tool)
    gate.finish(ticket, "ok")
    return ticket.decision.code


def run_once(host, *tools, sub=AGENT):
    with Gate(sub, environ=host.env) as gate:
        return [call(gate, tool) for tool in tools]


def revoke(host, grant_id):
    with host.store() as store:
        commit(store, [Change(GRANT, {"status": "revoked"}, grant_id)])


def backup_of(host):
    back_up(host.location.home, host.folder / "home.zip")
    return host.folder / "home.zip"


def stored_tools(host):
    """What the store itself holds, once all is shipped."""
    with host.store() as store:
        ship(store)
        return [record["tool_name"] for record in store.records(RecordQuery())]


def problems(host):
    with host.store() as store:
        return [found.problem for found in verify(store.location.home, store).problems]


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
