"""Seeded makers of bad input."""

import math

import msgspec
from msgspec import inspect

from remote.calls import stream
from remote.protocol import messages as m

MESSAGE_KINDS = m.Message.__subclasses__()
RECORD_KINDS = sorted({kind for name, kind in vars(stream).items() if name.isupper() and kind in range(1000)})


def mutate(rng, data):
    """The bytes, with a few changed, dropped, repeated or cut off."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.randint(1, 4)
        headers = bytes([rng.choice(b"\xc1\xc6\xc7\xcb\xcf\xd3\xd6\xdb\xdd\xdf\x91\x81\xff")])
        pieces = [rng.randbytes(end - start), b"", data[start:end] * 3, headers + b"\xff" * rng.choice([0, 4, 8])]
        data[start:end] = rng.choice(pieces)
        if rng.random() < 0.1:
            del data[start:]
    return bytes(data)


def any_message(rng, kind=None, words=("a", "b", "c")):
    """A message that decodes, with extreme values. Its texts are mostly from `words`, so that they refer to things."""
    kind = inspect.type_info(kind or rng.choice(MESSAGE_KINDS))
    while True:
        try:
            return m.decode(m.encode(_any_value(rng, kind, words)))[1]
        except (m.BadMessage, ValueError):
            continue


def _any_value(rng, kind, words):
    def some(item):
        return _any_value(rng, item, words)

    match kind:
        case inspect.StructType():
            chosen = [field for field in kind.fields if field.required or rng.random() < 0.4]
            return kind.cls(**{field.name: some(field.type) for field in chosen})
        case inspect.IntType():
            low, high = -(1 << 63) if kind.ge is None else kind.ge, kind.le or (1 << 64) - 1
            return min(max(rng.choice([low, high, 0, 1, 1, 1, 2, 2, 10_000, 20_000]), low), high)
        case inspect.FloatType():
            return rng.choice([0.0, 0.3, 1e308, math.inf, math.nan])
        case inspect.StrType() if kind.pattern:
            return rng.choice(["0" * 64, "f" * 64] if "{64}" in kind.pattern else words)
        case inspect.StrType():
            return rng.choice([*words, *words, "", "\0{}%s\n", "../\u202e😀", "x" * (kind.max_length or 5000)])
        case inspect.BytesType():
            return rng.choice([b"", b"\xff\0", b"../..", bytes(32)])
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.UnionType():
            return some(rng.choice(kind.types))
        case inspect.ListType() | inspect.VarTupleType():
            return [some(kind.item_type) for _ in range(rng.randrange(3))]
        case inspect.TupleType():
            return [some(item) for item in kind.item_types]
        case inspect.DictType():
            return {some(kind.key_type): some(kind.value_type)}
        case inspect.NoneType():
            return None
    raise NotImplementedError(kind)


def any_records(rng, spare=()):
    """A frame for a link to an actor: well-formed records that make no sense together, of any kind but `spare`."""
    kinds, sizes = (
        [kind for kind in (-1, *RECORD_KINDS, max(RECORD_KINDS) + 1) if kind not in spare],
        [0, 1, 3, 100, 1 << 40, 1 << 62],
    )
    records = [
        (rng.choice(kinds), rng.choice(sizes), rng.choice(["", "ping", "1"]), rng.randbytes(3), rng.sample(sizes, n))
        for n in rng.choices([0, 0, 1, 2], k=rng.randint(1, 3))
    ]
    return msgspec.msgpack.encode(records)
