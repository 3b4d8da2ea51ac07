import shutil

from daemon_runtime.identity.key_files import key_paths, load_key
from daemon_runtime.store.protocol import GRANT, KEY, REVOCATION, Change
from daemon_runtime.sync.refresh import refresh
from tests.support.host import AGENT
from tests.support.unchecked import commit

OTHER = "kestrel@example.org"
PAST = "20200101T000000"


def decided(gate):
    """The code of the decision on one call."""
    return gate.authorize("bank", "send").decision.code


def with_token(host, token, sub=AGENT, **env):
    return host.gate(sub, GRANTGATE_RUN_TOKEN=token, **env)


def entities(host, entity_type):
    with host.store() as store:
        return store.entities(entity_type)


def edit(host, entity, **fields):
    with host.store() as store:
        commit(store, [Change(entity.entity_type, fields, entity.entity_id)])


def delete(host, *entity_types):
    with host.store() as store:
        for entity in (it for entity_type in entity_types for it in store.entities(entity_type)):
            store.delete(entity.entity_id)
        refresh(store)


def copy_store(source, target):
    changes = [Change(kind, it.snapshot) for kind in (GRANT, KEY, REVOCATION) for it in entities(source, kind)]
    with target.store() as store:
        commit(store, changes)


def copy_key_files(source, target):
    shutil.copytree(source.home.path / "keys", target.home.folder() / "keys")


def private_key(host, thumbprint, sub=AGENT):
    return load_key(key_paths(host.home, sub)[thumbprint])
