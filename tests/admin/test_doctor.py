from daemon_runtime.admin.doctor import examine


def about_grants(host):
    [finding] = [it for it in examine(host.env) if it.check == "grants"]
    return finding.detail


def test_without_grants_it_says_what_the_default_is(host):
    host.run("store", "setup")
    assert "every agent is permissive" in about_grants(host)
    host.run("migrate", "finish")
    assert "every agent is denied" in about_grants(host)
    assert "permissive" not in about_grants(host)
