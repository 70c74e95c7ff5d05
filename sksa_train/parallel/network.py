"""How nodes reach each other. A node's own host name may resolve to loopback, so routes decide and names do not."""

import ipaddress
import os
import socket
from typing import NamedTuple

import psutil
import torch.distributed as dist


class Route(NamedTuple):
    own: str  # this node's address on the way there
    remote: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.own).is_loopback


def route_to(host: str) -> Route | None:
    """None if the name is unknown or there is no way. Connecting a UDP socket sends nothing."""
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return Route(probe.getsockname()[0], str(address[0]))
    except OSError:
        return None


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Called by every rank. Gloo would listen where the host name points."""
    route = route_to(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", route.own if route and not route.is_loopback else "")
    if route and route.is_loopback:  # this is the first node, so it looks for the way to another, if there is one
        others = filter(None, store.multi_get([f"address/{other}" for other in range(size)]))
        route = route_to(other.decode()) if (other := next(others, None)) else route
    for interface, addresses in psutil.net_if_addrs().items():
        if route and any(found.address == route.own for found in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
