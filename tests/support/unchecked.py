from daemon_runtime.sync.refresh import refresh


def commit(store, changes):
    """Writes policy as another program might, with no check and no history, so that it binds this host's next call."""
    written = store.write(changes)
    refresh(store)
    return written
