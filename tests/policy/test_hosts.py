"""`hosts`, for WebFetch and for connections. Nothing here opens a socket."""

import pytest
import yaml

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.calls import BUILTIN, Call, Workspace
from daemon_runtime.policy.confinement import Confinement
from daemon_runtime.policy.reach import parse_reach


def confine(*stated, ended=(), only=()):
    stated, ended, only = ([parse_reach({"hosts": it}) for it in group] for group in (stated, ended, only))
    return Confinement(Workspace("/w", "/h"), str, stated=stated, ended=ended, builtins={}, narrowing=only)


def fetch(url):
    return Call(BUILTIN, "WebFetch", {"url": url}, kind="builtin")


def connect(authority, purpose=None):
    return Call("network", authority, {"for": purpose} if purpose else {}, kind="network")


@pytest.mark.parametrize(
    ("entry", "inside", "outside"),
    [
        ("Example.org.", ["example.org:443", "EXAMPLE.org.:80"], ["example.org:22", "a.example.org:443"]),
        ("*.example.org", ["a.b.example.org:443"], ["example.org:443", "badexample.org:443", "example.org.test:443"]),
        ("example.org:22", ["example.org:22"], ["example.org:443"]),
        ("example.org:*", ["example.org:22"], ["example.org:0", "example.org:99999", "example.org:*", "example.org"]),
        ("b\xfccher.example", ["xn--bcher-kva.example:443"], ["bucher.example:443"]),
        ("10.0.0.0/8:5432", ["10.1.2.3:5432", "[::ffff:10.1.2.3]:5432"], ["11.0.0.1:5432", "10.1:5432"]),
        ("fd00::1", ["[fd00:0::1]:443"], ["[fd00::2]:443", "[fd00::1%eth0]:443"]),
        ("[fd00::/8]:22", ["[fd00::9]:22"], ["[fd00::9]:443"]),
        ("localhost:81", ["localhost:81", "127.0.0.1:81", "[::1]:81"], ["127.0.0.2:81", "localhost:80"]),
        ("*", ["example.org:443", "1.2.3.4:443"], ["example.org:25", "10.0.0.1:443", "localhost:443"]),
    ],
)  # fmt: skip
def test_an_entry_covers_just_what_it_says(entry, inside, outside):
    confinement = confine([entry])
    assert [it for it in inside + outside if confinement.refusal(connect(it))] == outside


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "0.0.0.0", "192.168.0.1", "169.254.1.1", "100.64.0.1", "224.0.0.1", "[::1]", "[::]", "[fe80::1]",
     "[::ffff:7f00:1]", "[::7f00:1]", "[64:ff9b::a00:1]", "[2002:a00:1::]", "LOCALHOST.", "a.localhost",
     "\uff11\uff12\uff17.0.0.1", "2130706433", "0x7f.1", "0177.0.0.1", "127.1", "%31%32%37.0.0.1", "127\u30020.0.1"],
)  # fmt: skip
def test_no_spelling_of_a_private_address_is_fetched_by_default(host):
    assert confine().refusal(fetch(f"http://{host}/"))
    assert confine(["*"]).refusal(connect(f"{host}:80"))


@pytest.mark.parametrize(
    "url",
    ["https://example.org/a/../b", "https://example.org/a/%2E%2e/b", "https://example.org/a/.\t./b", None, "",
     "https://example.org/a/..", "https://example.org/a/..%2fb", "https://example.org/a\\..\\b", "example.org",
     "https://example.org@other.test/", "https://me:pw@example.org/", "https://example.org\\@other.test/",
     "file:///etc/passwd", "ftp://example.org/", "https:example.org", "https:///example.org", " https://example.org"],
)  # fmt: skip
def test_a_url_that_a_client_would_rewrite_is_refused(url):
    assert "cannot tell" in confine().refusal(fetch(url))


def test_hosts_bound_fetches_once_given_and_ending_does_not_undo_that():
    url = fetch("HTTPS://Example.org/a...b/v1..v2?up=../x#..")
    assert confine().refusal(url) is None
    assert confine(["example.org"]).refusal(url) is None
    assert confine(["other.test"]).refusal(url)
    assert confine([]).refusal(url)
    assert confine(ended=[["example.org"]]).refusal(url)


def test_only_the_model_and_an_allowed_fetch_connect_by_default():
    assert confine().refusal(connect("example.org:443"))
    assert confine().refusal(connect("example.org:443", "WebFetch")) is None
    assert confine([]).refusal(connect("example.org:443", "WebFetch"))
    assert confine([], only=[[]]).refusal(connect("example.org:443", "model")) is None


def test_a_web_socket_needs_its_host():
    def watch(ws):
        return Call(BUILTIN, "Monitor", {"ws": ws}, kind="builtin")

    assert confine().refusal(watch({"url": "wss://a.test/feed"}))
    assert confine(["a.test"]).refusal(watch({"url": "wss://a.test/feed"})) is None
    assert confine(["a.test"]).refusal(watch("wss://a.test/feed"))
    assert confine(["a.test"]).refusal(fetch("wss://a.test/feed"))


def test_narrowing_only_narrows():
    confinement = confine(["a.test", "b.test"], only=[["b.test", "c.test"]])
    assert [it for it in "abc" if not confinement.refusal(connect(f"{it}.test:443"))] == ["b"]
    assert confine(only=[["b.test"]]).refusal(fetch("https://a.test"))


@pytest.mark.parametrize("authority", ["example.org:443", "example.org:22", "[fd00::1]:443", "[::1]:81", "10.0.0.1:80"])
def test_the_line_that_a_refusal_names_allows_the_connection(authority):
    line = yaml.safe_load(confine().refusal(connect(authority)).split("`")[1])
    assert confine(line["hosts"]).refusal(connect(authority)) is None


@pytest.mark.parametrize(
    "entry",
    ["https://example.org", "example.org/docs", ".example.org", "*example.org", "a.*.org", "10.0.*", "10.0.0.1/8",
     "*.1.2.3.4", "a.test, b.test", "example.org:0", "example.org:", "010.0.0.1", "me@example.org", 443],
)  # fmt: skip
def test_a_malformed_entry_is_refused(entry):
    with pytest.raises(InputError, match=r"^`hosts`"):
        parse_reach({"hosts": [entry]})
