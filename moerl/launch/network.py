"""Where a job's processes listen. It is loopback unless they span machines."""

import ipaddress
import os
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil

from moerl.config.schema import Recipe
from moerl.errors import InputError

LOOPBACK = "127.0.0.1"
_VARIABLE = "MOERL_ADDRESS"


def own_address(recipe: Recipe) -> str:
    servers = [resolve(urlsplit(url).hostname or "") for url in recipe.rollout.servers]
    if recipe.cluster.nodes == 1 and all(map(_is_loopback, servers)):
        return LOOPBACK
    address = resolve(os.environ.get(_VARIABLE) or socket.gethostname())
    interface_variables(address)
    return address


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"The host name '{host}' has no IPv4 address: {error.strerror}.") from None


def interface_variables(address: str) -> dict[str, str]:
    """They keep gloo and NCCL to that address's interface. Between machines, the user's own choice stands."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    if _is_loopback(address):
        return dict.fromkeys(names, "lo")
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {name: os.environ.get(name, interface) for name in names}
    raise InputError(f"{address} is not an address of this machine. Name one that is, with {_VARIABLE} or --host.")


def free_ports(count: int, address: str = LOOPBACK) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
