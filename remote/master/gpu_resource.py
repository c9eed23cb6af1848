"""One worker's cards, and the shares of them that jobs hold."""

from __future__ import annotations

from remote.resources import UNIT, Resources
from remote.wire.records import Card, CardLoad, CardShare, Grant, WorkerSpec


class CardBook:
    __slots__ = ("card", "gpu_booked", "load", "memory_booked", "shares")

    def __init__(self, card: Card) -> None:
        self.card = card
        self.load = CardLoad(card.uuid)
        self.shares: dict[str, CardShare] = {}
        self.gpu_booked = 0
        self.memory_booked = 0

    @property
    def has_outsider(self) -> bool:
        """Up to a tenth of a card goes to a desktop or a driver, and must not keep whole or half cards from jobs."""
        return self.load.outside * 10 > self.card.memory

    def matches(self, wanted: Resources) -> bool:
        return wanted.gpu_model.casefold() in self.card.model.casefold()

    def share_for(self, wanted: Resources) -> CardShare | None:
        """What the request would book here, if there is room."""
        size, outside = self.card.memory, self.load.outside
        if not self.matches(wanted) or wanted.gpu_memory > size - outside - self.memory_booked:
            return None
        if wanted.gpu >= UNIT:
            return None if self.shares or self.has_outsider else CardShare(self.card.uuid, UNIT, size)
        gpu = max(wanted.gpu, wanted.gpu_memory * UNIT // size, 1)
        memory = max(wanted.gpu_memory, wanted.gpu * size // UNIT)
        room = size - self.memory_booked - (outside if self.has_outsider else 0)
        return CardShare(self.card.uuid, gpu, memory) if memory <= room and gpu <= UNIT - self.gpu_booked else None


class GpuResource:
    __slots__ = ("books", "free")

    def __init__(self, spec: WorkerSpec) -> None:
        self.books = {card.uuid: CardBook(card) for card in spec.cards}
        self.free = len(self.books) * UNIT

    def pick(self, wanted: Resources) -> tuple[CardShare, ...] | None:
        """Choose cards: the fullest that has room and then the smallest, so that whole and big ones stay free."""
        if not wanted.wants_gpu:
            return ()
        count = max(wanted.gpu // UNIT, 1)
        books = sorted(self.books.values(), key=lambda book: (-book.gpu_booked, book.card.memory, book.card.index))
        shares = [share for book in books if (share := book.share_for(wanted))]
        return tuple(shares[:count]) if len(shares) >= count else None

    def take(self, job: str, grant: Grant) -> None:
        for share in grant.cards:
            book = self.books[share.uuid]
            book.shares[job] = share
            book.gpu_booked += share.gpu
            book.memory_booked += share.memory
            self.free -= share.gpu

    def give_back(self, job: str, grant: Grant) -> None:
        for share in grant.cards:
            book = self.books[share.uuid]
            del book.shares[job]
            book.gpu_booked -= share.gpu
            book.memory_booked -= share.memory
            self.free += share.gpu
