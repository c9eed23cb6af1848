"""An offer: what a machine claims about itself in a DNS-SD text record, none of which is proven."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import msgspec

from remote.credentials.invitations import fingerprint
from remote.exceptions import ClusterError
from remote.protocol.messages import Name
from remote.protocol.records import Capacity, Key, Port

NOTHING_HEARD = "Run `xparl offer` on the machine. It must be on this network segment, with UDP port 5353 open"
_MODEL_LENGTH = 48
"""Model names are cut to this length, since an entry of a text record holds only 255 bytes."""


class OfferedGpu(msgspec.Struct, frozen=True):
    model: str
    memory: Capacity


class Offer(msgspec.Struct, frozen=True):
    """Every later release must keep these entries, so that an earlier one can report the version mismatch."""

    name: Name
    key: Key
    addresses: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    port: Port
    protocol: int
    version: str
    python: str
    cpu: Capacity
    memory: Capacity
    gpus: tuple[OfferedGpu, ...] = ()

    @property
    def id(self) -> str:
        return fingerprint(self.key)

    def has_id(self, typed: str) -> bool:
        return self.id == typed.strip().casefold()

    def text_record(self) -> dict[str, str]:
        record = {name: str(getattr(self, name)) for name in ("name", "protocol", "version", "python", "cpu", "memory")}
        gpus = {f"gpu{index}": f"{gpu.memory} {gpu.model[:_MODEL_LENGTH]}" for index, gpu in enumerate(self.gpus)}
        return {**record, "key": self.key.hex(), **gpus}


def read(record: Mapping[bytes, bytes | None], addresses: Iterable[str], port: int | None) -> Offer | None:
    """Return the offer that an announcement describes, or None if it is malformed."""
    text = {name.decode(errors="replace"): (value or b"").decode(errors="replace") for name, value in record.items()}
    gpus: list[dict[str, str]] = []
    while entry := text.get(f"gpu{len(gpus)}"):
        memory, _, model = entry.partition(" ")
        gpus.append({"model": model, "memory": memory})
    try:
        known = {"key": bytes.fromhex(text.get("key", "")), "addresses": list(filter(is_remote, addresses))}
        return msgspec.convert({**text, **known, "port": port, "gpus": gpus}, Offer, strict=False)
    except (ValueError, msgspec.ValidationError):
        return None


def is_remote(ip: str) -> bool:
    """Return whether another machine could reach this address."""
    address = ipaddress.ip_address(ip)
    return address.version == 4 and not (address.is_loopback or address.is_multicast or address.is_unspecified)


def matching(offers: Sequence[Offer], wanted: str) -> list[Offer]:
    """Match by id before name, so that no machine can pass for another by taking that one's id as its name."""
    by_id = [offer for offer in offers if offer.has_id(wanted)]
    return by_id or [offer for offer in offers if offer.name.casefold() == wanted.strip().casefold()]


def choose(offers: Sequence[Offer], wanted: str) -> Offer:
    found = matching(offers, wanted)
    if len(found) == 1:
        return found[0]
    if found:
        listed = ", ".join(f"{offer.id} at {offer.addresses[0]}" for offer in found)
        raise ClusterError(f"{len(found)} machines are offered as {wanted}: {listed}. Invite one by its id")
    others = ", ".join(sorted({offer.name for offer in offers}))
    raise ClusterError(f"no machine is offered as {wanted}. " + (f"On offer: {others}" if others else NOTHING_HEARD))


def nearest_first(addresses: Iterable[str], own: Sequence[ipaddress.IPv4Interface]) -> list[str]:
    """Put addresses on this machine's networks first, and last those that it has too, such as a Docker bridge's."""

    def distance(text: str) -> tuple[bool, bool]:
        ip = ipaddress.IPv4Address(text)
        return any(ip == one.ip for one in own), not any(ip in one.network for one in own)

    return sorted(addresses, key=distance)
