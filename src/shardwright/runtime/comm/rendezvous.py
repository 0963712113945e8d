"""What the ranks of a torchrun or SLURM job settle through the store, before a process group could hang on it."""

import ipaddress
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from shardwright.errors import JobError, ShardwrightError, brief, some


def fresh_store(rank: int, ranks: int, timeout: float) -> dist.Store:
    """Connects to the job's store, under a prefix that is new for each attempt.

    torchrun's store outlives a restart, with the dead ranks' addresses in it.
    """
    deadline, name = time.monotonic() + timeout, secrets.token_hex(8)
    try:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
        if rank:
            store.set(f"asking {rank}", name)
            name = store.get(f"answer {name}").decode()
            store.set(f"{name} heard {rank}", "")
        while not rank and (waiting := [r for r in range(1, ranks) if not store.check([f"{name} heard {r}"])]):
            if time.monotonic() > deadline:
                raise JobError(f"rank {some(map(str, waiting))} never joined the job")
            for other in (r for r in waiting if store.check([f"asking {r}"])):
                store.set(f"answer {store.get(f'asking {other}').decode()}", name)
            time.sleep(0.02)
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT')}"
        raise JobError(
            f"the ranks could not meet at {place} ({brief(error)}); check MASTER_ADDR and MASTER_PORT"
        ) from None
    return dist.PrefixStore(name, store)


def barrier(store: dist.Store, name: str, ranks: int) -> None:
    """Waits until all ranks have reached the barrier `name`, using only the store."""
    if store.add(name, 1) == ranks:
        store.set(f"{name} by all", "")
    store.wait([f"{name} by all"])


def refuse_shared_devices(store: dist.Store, ranks: int, identity: str | None, refusal: str) -> None:
    """Raises on all ranks if two have claimed one device.

    A task that is bound to its GPU sees that one alone, so only UUIDs tell whether a host has too few.
    """
    if identity is not None and store.add(f"device {identity}", 1) > 1:
        store.set("too few devices", refusal)
    barrier(store, "devices claimed", ranks)
    message = store.get("too few devices").decode() if store.check(["too few devices"]) else None
    if message is not None:
        with suppress(dist.DistError):  # rank 0 may be the store, and must stay until all have read it
            barrier(store, "refusal read", ranks)
        raise ShardwrightError(message)


def choose_gloo_interface(store: dist.Store, ranks: int) -> None:
    """Sets GLOO_SOCKET_IFNAME in a job on several hosts, where gloo would listen on loopback.

    gloo listens where the host's name leads, which Debian and Ubuntu make loopback. NCCL finds its own way.

    So we name the interface that leads to the first host, and on that host, the one that leads to another.
    """
    if os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        return
    address = _address_facing(os.environ.get("MASTER_ADDR"))
    if address is not None:
        store.set("an address", address)
    barrier(store, "addresses given", ranks)
    if "GLOO_SOCKET_IFNAME" in os.environ or _address_facing(socket.gethostname()) is not None:
        return
    if address is None and store.check(["an address"]):
        address = _address_facing(store.get("an address").decode())
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _address_facing(host: str | None) -> str | None:
    """Ours on the route to `host`, or None if that is loopback or there is none. No packet is sent."""
    with suppress(OSError):
        family, kind, _, _, place = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(place)
            address = route.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None
