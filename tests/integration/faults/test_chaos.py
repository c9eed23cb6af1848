"""A brief chaos run, and that its audit can fail."""

from tests.chaos.run import Summary, _audit, run


def test_a_brief_chaos_run_ends_well(tmp_path):
    summary = run(tmp_path, seed=1, faults=15)
    assert not summary.problems, str(summary)
    assert summary.faults.total() == 15 and summary.outcomes["answered"]


def test_the_audit_finds_repeats_disorder_and_answers_from_nowhere(tmp_path):
    (tmp_path / "host/project").mkdir(parents=True)
    (tmp_path / "host/ledger").write_text("first a/0\nfirst a/2\nfirst a/1\nsecond a/2\n")
    (tmp_path / "host/project/a.journal").write_text("answered a/0\nwrong a/1\nActorDiedError a/2\nanswered a/3\n")
    _audit(tmp_path, summary := Summary(0))
    assert summary.problems == [
        "call a/2 ran 2 times",
        "calls ran out of order: [0, 2, 1]",
        "a/1: wrong, after 1 run(s)",
        "a/3: answered, after 0 run(s)",
    ]
