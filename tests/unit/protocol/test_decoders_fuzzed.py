"""Whatever arrives, a decoder gives a value or its own error, and nothing else."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remote.calls import stream as s
from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from tests.support.mutation import MESSAGE_KINDS, any_message, any_records, mutate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TOKEN = Token("user", bytes(range(32)), bytes(range(32, 64)))


def try_decoding(frame):
    try:
        ref, message = m.decode(frame)
    except (m.BadMessage, m.VersionMismatch) as error:
        m.encode(m.Refused("invalid", str(error)))  # the error is sent back
        return "refused"
    again = m.encode(message, ref)
    assert m.encode(m.decode(again)[1], ref) == again
    return "decoded"


def test_mutated_messages_of_every_kind():
    rng, outcomes = random.Random(0), Counter()
    for kind in MESSAGE_KINDS:
        for _ in range(5):
            frame = m.encode(any_message(rng, kind), 7)
            assert try_decoding(frame) == "decoded"
            outcomes.update(try_decoding(mutate(rng, frame)) for _ in range(100))
    assert outcomes["decoded"] > 100 < outcomes["refused"]


@seeded
@given(st.binary())
def test_arbitrary_bytes_are_no_message(data):
    assert try_decoding(data) == try_decoding(bytes([m.PROTOCOL]) + data) == "refused"


@pytest.mark.parametrize("value", [b"\x91" * 1_000_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff"], ids=len)
def test_deep_nesting_and_claims_of_great_length(value):
    assert try_decoding(bytes([m.PROTOCOL]) + b"\x92\x00\x82\xa4type\xa5Hello\xa1x" + value) == "refused"
    for frame in (value, b"\x91\x96\x04\x00\xa0\xc4\x00\x90" + value):
        with pytest.raises(m.BadMessage):
            s.Stream(print).feed(frame)


def frames_of(values):
    frames = []
    sender = s.Stream(lambda frame: frames.append(bytes(frame)))
    for seq, (body, buffers) in enumerate(values):
        sender.outbox.append(s.pack(s.CALL, seq, "method", body, [memoryview(buffer) for buffer in buffers]))
    sender.flush()
    return frames


@seeded
@given(st.lists(st.tuples(st.binary(), st.lists(st.binary(min_size=1), max_size=3)), max_size=4))
def test_a_stream_gives_what_was_sent(values):
    receiver = s.Stream(print)
    records = [record for frame in frames_of(values) for record in receiver.feed(frame)]
    assert [(bytes(record.body), [bytes(buffer) for buffer in record.buffers]) for record in records] == values


def small(size):
    if size > 1 << 20:
        raise MemoryError
    return bytearray(size)


@pytest.mark.parametrize("ring", [None, memoryview(bytes(s.RING_BYTES))], ids=["socket", "ring"])
def test_a_stream_of_mutated_or_misplaced_frames(ring):
    rng, outcomes = random.Random(1), Counter()
    sound = frames_of([(b"body", []), (b"body", [b"abc", b"de"]), (b"", [b"x" * 100])])
    for _ in range(10_000):
        frames, position = list(sound), rng.randrange(len(sound))
        frames[position] = rng.choice([mutate(rng, frames[position]), any_records(rng), rng.choice(sound)])
        receiver = s.Stream(lambda frame: None, small)
        receiver.ring_in = ring
        try:
            for record in [record for frame in frames for record in receiver.feed(frame)]:
                assert [len(buffer) for buffer in record.buffers] == list(record.sizes[1:])
            receiver.flush()
            outcomes["taken"] += 1
        except m.BadMessage:
            outcomes["refused"] += 1
    assert outcomes["taken"] > 100 < outcomes["refused"]


def try_parsing(text):
    try:
        return Token.parse(text, "the test")
    except ClusterError as error:
        assert str(error).startswith("wrong token: the test is") and TOKEN.reveal()[-20:-10] not in str(error)
        return None


@pytest.mark.parametrize("pasted", ["`{}`", "\u201c{}\u201d.", "\ufeff{}\u200b", "<{}>,"])
def test_a_token_pasted_from_chat_or_mail_is_read(pasted):
    assert try_parsing(pasted.format(TOKEN.reveal())) == TOKEN


def test_a_mutated_token_is_refused_or_has_the_same_keys():
    rng = random.Random(2)
    texts = [mutate(rng, TOKEN.reveal().encode()).decode(errors="surrogateescape") for _ in range(5000)]
    assert {try_parsing(text) for text in [*texts, f' "{TOKEN.reveal()}"\r\n']} == {None, TOKEN}


@seeded
@given(st.sampled_from(["", "xparl1-user-", "xparl9-owner-"]), st.text())
def test_arbitrary_text_is_no_token(prefix, text):
    assert try_parsing(prefix + text) is None
