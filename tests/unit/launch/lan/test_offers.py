import re
from ipaddress import IPv4Interface

import pytest
from msgspec.structs import replace

from remote.credentials import invitations
from remote.exceptions import ClusterError
from remote.launch.lan import offers
from remote.launch.lan.inviting import token_name
from remote.launch.lan.offers import Offer, OfferedGpu
from remote.protocol.messages import Challenge, Knock, Reveal

ONE, TWO, THREE, FOUR, FIVE = (bytes([number]) * 32 for number in range(5))
DESK = Offer(
    "Büro 2", ONE, ("10.0.0.2",), 7000, 1, "1.0", "3.11", 20_000, 1 << 34, (OfferedGpu("NVIDIA A40", 48 << 30),) * 2
)


def record(offer=DESK, **changes):
    entries = {name.encode(): value.encode() for name, value in offer.text_record().items()}
    return entries | {name.encode(): value for name, value in changes.items()}


def test_an_offer_survives_its_text_record_and_entries_of_later_releases():
    assert offers.read(record(colour=b"\xff"), DESK.addresses, DESK.port) == DESK


def test_the_longest_model_name_fits_an_entry():
    entries = record(replace(DESK, gpus=(OfferedGpu("\U0001f5a5" * 1000, 1 << 48),)))
    assert max(len(name + b"=" + value) for name, value in entries.items()) <= 255


@pytest.mark.parametrize(
    "change",
    [
        {"key": b"abcd"},
        {"key": b"\xff" * 64},
        {"key": None},
        {"name": b""},
        {"name": b"x" * 65},
        {"cpu": b"-1"},
        {"cpu": b"nan"},
        {"memory": b"9" * 200},
        {"protocol": None},
        {"gpu1": b"much A40"},
    ],
)
def test_a_malformed_announcement_is_no_offer(change):
    assert offers.read(record(**change), DESK.addresses, DESK.port) is None


def test_an_announcement_needs_a_port_and_an_address_that_is_not_our_own_loopback():
    unusable = ["127.0.0.1", "0.0.0.0", "224.0.0.251", "fe80::1"]
    assert offers.read(record(), [*unusable, *DESK.addresses], DESK.port) == DESK
    assert offers.read(record(), unusable, DESK.port) is None
    assert offers.read(record(), DESK.addresses, None) is None
    assert offers.read({}, DESK.addresses, DESK.port) is None


def test_two_offers_with_one_name_are_told_apart_by_id():
    twin = replace(DESK, key=TWO, addresses=("10.0.0.3",))
    assert offers.choose([DESK], " büro 2") == DESK
    with pytest.raises(ClusterError, match=f"{DESK.id} at 10.0.0.2, {twin.id} at 10.0.0.3. Invite one by its id"):
        offers.choose([DESK, twin], DESK.name)
    assert offers.choose([DESK, twin], twin.id.upper()) == twin


def test_a_name_cannot_pass_for_anothers_id():
    poser = replace(DESK, name=DESK.id, key=TWO)
    assert offers.choose([poser, DESK], DESK.id) == DESK
    assert not poser.has_id(DESK.id)


def test_an_unknown_name_is_answered_with_what_there_is():
    with pytest.raises(ClusterError, match=r"no machine is offered as lab\. On offer: Büro 2"):
        offers.choose([DESK], "lab")
    with pytest.raises(ClusterError, match="Run `xparl offer` on the machine"):
        offers.choose([], "lab")


def test_the_address_on_our_network_is_tried_first_and_one_that_we_have_too_last():
    own = [IPv4Interface("172.17.0.1/16"), IPv4Interface("10.0.0.1/24")]
    assert offers.nearest_first(["172.17.0.1", "10.9.0.2", "10.0.0.2"], own) == ["10.0.0.2", "10.9.0.2", "172.17.0.1"]


@pytest.mark.parametrize("machine", ["desk", "--all", "$(reboot); 'x'", "机器", "x" * 64])
def test_any_machine_gets_a_token_name_of_its_own_that_a_shell_leaves_alone(machine):
    assert re.fullmatch(r"\w[\w-]{7,63}", token_name(machine), re.ASCII)
    assert token_name(machine) != token_name(machine)


def test_the_code_covers_both_keys_both_numbers_and_all_that_the_owner_is_shown():
    knock = Knock("ann", "head", "10.0.0.1:6006", 60)
    honest = [ONE, TWO, knock, Challenge(THREE), Reveal(FOUR)]
    changes = [(0, FIVE), (1, FIVE), (3, Challenge(FIVE)), (4, Reveal(FIVE))]
    changes += [(2, replace(knock, **{field: "10.0.0.9:6006"})) for field in ("user", "hostname", "master")]
    codes = {invitations.code(*honest[:at], other, *honest[at + 1 :]) for at, other in changes}
    assert len(codes | {invitations.code(*honest)}) == len(changes) + 1
    assert all(re.fullmatch(r"\d{3}-\d{3}", code) for code in codes)
