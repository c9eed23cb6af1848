"""What a machine says of itself, as a DNS-SD text record, and which machine a user means. None of it is proven."""

from __future__ import annotations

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
"""An entry of a text record holds 255 bytes."""


class OfferedGpu(msgspec.Struct, frozen=True):
    model: str
    memory: Capacity


class Offer(msgspec.Struct, frozen=True):
    """Every later release must keep these entries, so that an earlier one can say that the two differ."""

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
    """None for anything malformed."""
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
    """Whether one machine could know another by this address."""
    address = ipaddress.ip_address(ip)
    return address.version == 4 and not (address.is_loopback or address.is_multicast or address.is_unspecified)


def matching(offers: Sequence[Offer], wanted: str) -> list[Offer]:
    """An id comes first, so that no machine can pass for another by taking its id for a name."""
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
    """Those on a network of ours, then the rest. One that we have too, as a container bridge's, comes last."""

    def distance(text: str) -> tuple[bool, bool]:
        ip = ipaddress.IPv4Address(text)
        return any(ip == gpu.ip for gpu in own), not any(ip in gpu.network for gpu in own)

    return sorted(addresses, key=distance)
