"""This machine's own addresses."""

import ipaddress
import socket
from contextlib import suppress

import psutil

# Networks of containers and virtual machines. Other machines have no way in, and often use the same numbers.
_INTERNAL = ("docker", "br-", "veth", "podman", "cni", "virbr", "lxcbr", "lxdbr", "vmnet", "vboxnet")


def own_hosts() -> dict[str, str]:
    """Each address, with the name of its interface."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def dialable_hosts(*, ipv6: bool) -> list[str]:
    """The likeliest to work from another machine come first."""
    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    ranks = {}
    for host, name in own_hosts().items():
        ip = ipaddress.ip_address(host)
        if name not in down and not ip.is_link_local and (ipv6 or ip.version == 4):
            ranks[host] = (ip.is_loopback, name.startswith(_INTERNAL), ip.version)
    return sorted(ranks, key=ranks.__getitem__)


def lan_hosts() -> list[str]:
    """Those that other machines may share a network with."""
    with suppress(OSError):  # Listing interfaces needs a spare file.
        inner = {host for host, name in own_hosts().items() if name.startswith(_INTERNAL)}
        hosts = [host for host in dialable_hosts(ipv6=True) if host not in inner]
        return [host for host in hosts if not ipaddress.ip_address(host).is_loopback]
    return []


def plain_host(host: str) -> str:
    """A dual-stack socket writes IPv4 addresses as IPv6 ones."""
    return host.removeprefix("::ffff:") if "." in host else host
