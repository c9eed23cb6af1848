"""Announces and finds offers by mDNS. Only this module uses zeroconf, which is optional and so is imported late."""

import contextlib
import importlib.util
import ipaddress
import socket
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from remote.exceptions import ClusterError
from remote.launch.lan import offers
from remote.launch.lan.offers import Offer

SERVICE = "_xparl._tcp.local."
_ROUNDS = 3


def require() -> None:
    if importlib.util.find_spec("zeroconf") is None:
        raise ClusterError("finding machines on the LAN needs the zeroconf package: pip install 'xparl[discovery]'")


def network_interfaces() -> list[ipaddress.IPv4Interface]:
    """Return this machine's address and network on each interface that is up."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}")
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name.partition(":")[0] in up and address.family == socket.AF_INET and offers.is_remote(address.address)
    ]
    if not found:
        raise ClusterError("this machine is on no network: it has no IPv4 address but loopback")
    return found


def _instance(offer: Offer) -> str:
    return f"{offer.id}.{SERVICE}"


@contextlib.contextmanager
def announced(offer: Offer, own_ips: list[str]) -> Iterator[None]:
    """Announce the offer, during the block, on the network interfaces that have these addresses."""
    from zeroconf import ServiceInfo, Zeroconf

    # Both names come from a fresh key, so they need no probing, and the machine's own mDNS name is left alone.
    service = ServiceInfo(
        SERVICE,
        _instance(offer),
        offer.port,
        properties=offer.text_record(),
        server=f"xparl-{offer.id}.local.",
        parsed_addresses=list(offer.addresses),
    )
    with Zeroconf(own_ips) as zeroconf:  # Closing it withdraws the announcement.
        zeroconf.register_service(service, cooperating_responders=True)
        yield


def browse(wait_s: float, enough: Callable[[list[Offer]], object] = lambda _: True) -> list[Offer]:
    """Listen for `wait_s`, and again, a few times at most, while the offers that were found are not `enough`."""
    from zeroconf import BadTypeInNameException, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

    interfaces = network_interfaces()
    states: dict[str, ServiceStateChange] = {}

    def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
        states[name] = state_change

    def heard() -> Iterator[Offer]:
        for name, state in states.copy().items():
            with contextlib.suppress(BadTypeInNameException):
                service = ServiceInfo(SERVICE, name)
                if state is not ServiceStateChange.Removed and service.load_from_cache(zeroconf):
                    offer = offers.read(service.properties, service.parsed_addresses(), service.port)
                    if offer and _instance(offer) == name:
                        yield replace(offer, addresses=tuple(offers.nearest_first(offer.addresses, interfaces)))

    with Zeroconf([str(one.ip) for one in interfaces]) as zeroconf, ServiceBrowser(zeroconf, SERVICE, [on_change]):
        for _ in range(_ROUNDS):
            time.sleep(wait_s)
            found = sorted(heard(), key=lambda offer: (offer.name, offer.id))
            if enough(found):
                break
    return found
