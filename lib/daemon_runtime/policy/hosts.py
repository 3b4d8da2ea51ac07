"""Hosts: the entries of `hosts`, and where a URL or a connection leads."""

import re
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from msgspec import Struct

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

SCHEME_PORTS = {"http": 80, "https": 443}
_WEB_PORTS = frozenset(SCHEME_PORTS.values())
_LOOPBACK = (ip_network("127.0.0.1"), ip_network("::1"))
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Inside a cloud, though `ipaddress` calls them global: the IETF's own block, and Azure's host agent.
_PLATFORM = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))
_LONGEST_NAME = 253

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# URL parsers and resolvers read a host that ends so as an address: 127.1, 0x7f000001, 0177.0.0.1.
_NUMERIC = re.compile(r"(^|\.)([0-9]+|0x[0-9a-f]*)$")
_AUTHORITY = re.compile(r"(?:\[([^\[\]]*:[^\[\]]*)\]|([^:\[\]]+))(?::([0-9]{1,5}|\*))?")
_URL = re.compile(r"(http|ws)(s?)://([^/?#]*)([^?#]*)", re.IGNORECASE | re.ASCII)
_DOT_SEGMENT = re.compile(r"(/|%2f|%5c)(\.|%2e){2}(/|;|%2f|%5c| *$)", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Destination(Struct, frozen=True):
    host: str
    """A name in lower-case ASCII, or an address in its usual spelling."""
    port: int
    address: Address | None = None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def entry(self) -> str:
        """The entry of `hosts` that grants it."""
        return self.host if self.port in _WEB_PORTS else str(self)

    @property
    def is_loopback(self) -> bool:
        if self.address is None:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return self.address.is_loopback

    @property
    def is_private(self) -> bool:
        """As far as can be told without resolving it."""
        return self.is_loopback if self.address is None else not _is_public(self.address)


class HostRule(Struct, frozen=True):
    name: str = ""
    """A name, `*.suffix` or `*`."""
    networks: tuple[Network, ...] = ()
    ports: frozenset[int] | None = _WEB_PORTS
    """None is every port."""

    def covers(self, to: Destination) -> bool:
        if self.ports is not None and to.port not in self.ports:
            return False
        if self.name == "*":
            return not to.is_private
        if to.address is not None:
            return any(to.address in network for network in self.networks)
        return to.host.endswith(self.name[1:]) if self.name.startswith("*") else to.host == self.name


def any_covers(rules: Iterable[HostRule], to: Destination) -> bool:
    return any(rule.covers(to) for rule in rules)


def loopback_ports(rules: Iterable[HostRule]) -> tuple[int, ...]:
    local = (rule for rule in rules if any(_LOOPBACK[0].network_address in network for network in rule.networks))
    return tuple(sorted({port for rule in local for port in rule.ports or ()}))


def parse_host_rule(entry: str) -> HostRule:
    """Raises ValueError with the remedy."""
    if "://" in entry or "@" in entry:
        raise ValueError("write the host alone, as in docs.example.org, and limit paths with `pattern_url`")
    is_bare_ipv6 = entry.count(":") > 1 and "[" not in entry
    host, port = (entry, None) if is_bare_ipv6 else _split(entry)
    ports = _WEB_PORTS if port is None else None if port == "*" else frozenset([_port(port)])
    if "/" in host:
        try:
            return HostRule(networks=(ip_network(host),), ports=ports)
        except ValueError:
            raise ValueError("write a host without a path, or a network by its first address: 10.0.0.0/8") from None
    if host == "*":
        return HostRule(host, ports=ports)
    suffix = host.removeprefix("*.")
    if "*" in suffix or suffix.startswith("."):
        raise ValueError("write the names below a domain as *.example.org")
    name, address = _host(suffix)
    if address is None:
        name = name if suffix == host else f"*.{name}"
        return HostRule(name, _LOOPBACK if name == "localhost" else (), ports)
    if suffix != host:
        raise ValueError("write a range of addresses as 10.0.0.0/8")
    return HostRule(networks=(ip_network(address),), ports=ports)


def parse_destination(authority: str, usual_port: int | None = None) -> Destination:
    """Of `host:port`. Raises ValueError with the remedy for a spelling on which programs could differ."""
    if "@" in authority:
        raise ValueError("leave out the user name and password before the host")
    host, port = _split(authority)
    name, address = _host(host)
    return Destination(name, _port(port or str(usual_port)), address)


def url_destination(url: object, scheme: str = "http") -> Destination:
    """Raises ValueError with the remedy for a URL that a client would rewrite before it fetches it."""
    if not isinstance(url, str) or not (match := _URL.match(url)) or match[1].lower() != scheme:
        raise ValueError(f"send a URL that starts with {scheme}s:// or {scheme}://")
    _, secure, authority, path = match.groups()
    if "\\" in match[0] or _CONTROL.search(url):
        raise ValueError("send the URL without backslashes or control characters")
    if _DOT_SEGMENT.search(path):
        raise ValueError("send the URL without `..`")
    return parse_destination(authority, SCHEME_PORTS["https" if secure else "http"])


def _split(authority: str) -> tuple[str, str | None]:
    if len(authority) > 2 * _LONGEST_NAME or not (match := _AUTHORITY.fullmatch(authority)):
        raise ValueError("write the host as example.org, example.org:8443 or [2001:db8::1]:8443")
    return match[1] or match[2], match[3]


def _port(text: str) -> int:
    if not text.isdigit() or not 0 < int(text) < 65536:
        raise ValueError("give a port from 1 to 65535")
    return int(text)


@lru_cache(maxsize=1024)
def _host(text: str) -> tuple[str, Address | None]:
    if not text.isascii():
        import idna  # large tables, which few hosts need

        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            raise ValueError("write the host's name in its ASCII form") from None
    name = text.lower().removesuffix(".")
    if "%" not in name and (":" in name or _NUMERIC.search(name)):
        try:
            address = ip_address(name)
        except ValueError:
            raise ValueError("write an address in its usual form, as in 192.0.2.1 or [2001:db8::1]") from None
        address = getattr(address, "ipv4_mapped", None) or address
        return str(address), address
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise ValueError("write one host, in letters, digits, hyphens and dots")
    return name, None


@lru_cache(maxsize=1024)
def _is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in it for it in _PLATFORM)
    if carried := IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour:
        return _is_public(carried)
    return address in _GLOBAL_UNICAST and address.is_global
