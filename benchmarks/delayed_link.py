"""Two network namespaces, joined by a link with a delay and a limited rate. It needs root.

Threads pass the packets between two TUN devices, since many kernels lack `tc`'s netem.
"""

import fcntl
import os
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import inf
from queue import SimpleQueue
from threading import Thread

DEVICE = "link0"
_PACKET_BYTES = 65_000
"""Large packets leave the cores to the ranks."""
# From linux/if_tun.h.
_TUNSETIFF = 0x400454CA
_IFF_TUN = 0x0001
_IFF_NO_PI = 0x1000


@dataclass
class Link:
    hosts: list[str]
    delay_seconds: float = 0.0
    bytes_per_second: float = inf


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def _plug_in(host: str, address: str) -> int:
    """The file from which the host's packets are read, and to which those for it are written."""
    file = os.open("/dev/net/tun", os.O_RDWR)
    name = f"mesh{os.getpid()}"
    fcntl.ioctl(file, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    _ip(f"link set {name} netns {host} name {DEVICE}")
    _ip(f"-n {host} address add {address} dev {DEVICE}")
    _ip(f"-n {host} link set {DEVICE} up mtu {_PACKET_BYTES}")
    _ip(f"-n {host} link set lo up")
    return file


def _until_unplugged(work: Callable[[], None]) -> None:
    # A real link does not wait for a core, and the ranks keep all cores busy.
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    with suppress(OSError):
        work()


def _carry(link: Link, source: int, target: int) -> None:
    """Starts one direction of the link."""
    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def accept() -> None:
        free_at = 0.0
        while packet := os.read(source, _PACKET_BYTES):
            free_at = max(free_at, time.monotonic()) + len(packet) / link.bytes_per_second
            under_way.put((free_at + link.delay_seconds, packet))

    def deliver() -> None:
        for arrival, packet in iter(under_way.get, None):
            time.sleep(max(arrival - time.monotonic(), 0))
            os.write(target, packet)

    for work in (accept, deliver):
        Thread(target=_until_unplugged, args=[work], daemon=True).start()


@contextmanager
def two_hosts() -> Iterator[Link]:
    link = Link([f"mesh-opt-{os.getpid()}-{number}" for number in range(2)])
    with ExitStack() as stack:
        ends = []
        for number, host in enumerate(link.hosts, 1):
            _ip(f"netns add {host}")
            stack.callback(_ip, f"netns delete {host}")
            ends.append(_plug_in(host, f"10.0.0.{number}/24"))
        _carry(link, *ends)
        _carry(link, *reversed(ends))
        yield link
