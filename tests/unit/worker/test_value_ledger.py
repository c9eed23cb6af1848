from remote.protocol.records import HeldValues
from remote.worker.value_ledger import ValueEntry, ValueLedger


def ledger_of(budget, job="", **sizes):
    ledger = ValueLedger(budget)
    for name, size in sizes.items():
        ledger.add(ValueEntry(name, "ann", f"owner of {name[0]}", size, job))
    return ledger


def test_the_least_recently_used_values_are_spilled_until_the_rest_fit():
    ledger, spilled = ledger_of(5, a=2, b=2, c=2, d=3), []
    ledger.note_used("a")
    while entry := ledger.next_to_spill():
        ledger.note_spilled(entry)
        spilled.append(entry.id)
    assert (spilled, ledger.memory) == (["b", "c"], 5)
    ledger.note_used("b")
    ledger.remove("b")
    ledger.remove("a")
    assert ledger.memory == 3 and list(ledger.entries) == ["c", "d"]


def test_each_owners_values_are_counted_by_where_they_lie():
    ledger = ledger_of(0, a1=1, a2=2, b1=4)
    ledger.note_spilled(ledger.entries["a1"])
    assert ledger.totals() == (HeldValues("owner of a", 2, 2, 1), HeldValues("owner of b", 1, 4, 0))
    assert ledger.owned_by(["owner of a", "stranger"]) == ["a1", "a2"]


def test_only_an_unclaimed_value_times_out_and_only_after_its_job():
    ledger = ledger_of(9, "job", claimed=1, unclaimed=1)
    ledger.entries["claimed"].job = ""
    assert ledger.orphans(100, {"job"}, 10) == ledger.orphans(6, (), 10) == []
    assert ledger.orphans(6, (), 10) == ["unclaimed"]
