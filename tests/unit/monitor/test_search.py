import pytest

from remote.monitor.search import SearchEntry, find

ROWS = {
    "17aa01": SearchEntry("17aa01", ("sweep", "--lr 0.17 --seed 3", "failed"), "exited with code 1"),
    "bb1702": SearchEntry("bb1702", ("sweep", "--lr 3 --seed 17", "succeeded"), "exited with code 0"),
    "cc0003": SearchEntry("cc0003", ("sweep", "--lr 1 --seed 170", "queued"), "needs 17 CPUs"),
    "dd0004": SearchEntry("dd0004", ("Café (b)", "run_017.mx3", None), ""),
}


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("17", "bb1702 dd0004"),
        ("0.17", "17aa01"),
        ("1", "cc0003"),
        ("seed 3", "17aa01"),
        ("3 sweep", "17aa01 bb1702"),
        ("code 1", "17aa01"),
        (" FAILED  swe ", "17aa01"),
        ("17aa", "17aa01"),
        ("1702", ""),
        ("cafÉ (", "dd0004"),
        ("", "17aa01 bb1702 cc0003 dd0004"),
    ],
)
def test_what_a_query_finds(query, found):
    assert find(query, list(ROWS), ROWS.__getitem__) == found.split()
