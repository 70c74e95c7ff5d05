"""Addresses between nodes. Only loopback is real here; a table stands for a cluster's routes."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import utils

from sksa_train.cli.commands.launch import _meeting_options
from sksa_train.parallel import network
from sksa_train.parallel.network import Route, choose_gloo_interface, route_to

# On the head node its own name resolves to loopback, as Debian sets it up.
HEAD = {"head": Route("127.0.0.1", "127.0.1.1"), "192.0.2.1": Route("192.0.2.1", "192.0.2.1")}
HEAD |= {"192.0.2.2": Route("192.0.2.1", "192.0.2.2")}
OTHER = {"head": Route("192.0.2.2", "192.0.2.1"), "192.0.2.1": Route("192.0.2.2", "192.0.2.1")}


@pytest.fixture
def on_node(monkeypatch):
    def enter(routes, **environment):
        addresses = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": routes["192.0.2.1"].own}
        interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
        monkeypatch.setattr(network, "route_to", routes.get)
        monkeypatch.setattr(utils, "_matches_machine_hostname", lambda host: routes is HEAD and host == "head")
        monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "head"} | environment)

    return enter


def test_the_way_to_loopback_is_loopback():
    assert route_to("127.0.0.1") == Route("127.0.0.1", "127.0.0.1") and route_to("localhost").is_loopback


@pytest.mark.parametrize(("chosen", "expected"), [({}, "eth1"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_gloo_listens_where_the_other_nodes_are(chosen, expected, on_node):
    store = dist.HashStore()
    for rank, routes in ((1, OTHER), (0, HEAD)):
        on_node(routes, **chosen)
        choose_gloo_interface(store, rank, 2)
        assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_on_one_node_gloo_stays_on_loopback(on_node):
    on_node(HEAD)
    choose_gloo_interface(dist.HashStore(), 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("routes", "head", "address", "settings"),
    [
        (HEAD, "head", None, ""),
        (HEAD, "192.0.2.1", "192.0.2.1", ",is_host=true"),
        (OTHER, "head", None, ""),
        (OTHER, "192.0.2.1", "192.0.2.2", ""),
        (OTHER, "not up yet", None, ""),
    ],
)
def test_nodes_wait_ten_minutes_and_give_addresses_that_others_reach(routes, head, address, settings, on_node):
    on_node(routes)
    options = _meeting_options(head)
    assert (options.get("local-addr"), options["rdzv-conf"]) == (address, f"read_timeout=600{settings}")


def test_torchruns_own_variables_win(on_node):
    on_node(OTHER, PET_LOCAL_ADDR="mine", PET_RDZV_CONF="read_timeout=5")
    options = _meeting_options("192.0.2.1")
    assert options["local-addr"] == "mine"
    assert utils._parse_rendezvous_config(options["rdzv-conf"]) == {"read_timeout": "5"}
