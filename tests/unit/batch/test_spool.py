"""The file in which a running job's output is kept."""

from remote.batch.spool import _batches, _Spool, _take_over_older_files
from remote.protocol import messages as m


def test_a_file_cut_short_at_any_byte_goes_on_from_its_last_whole_batch(tmp_path):
    path = tmp_path / "job.0.spool"
    first, second = m.Log("job", [(1, b"one")], 8), m.Log("job", [(2, b"two")], 16)
    _Spool(path).append("storage", first)
    whole = path.stat().st_size
    _Spool(path).append("storage", second)
    both = path.read_bytes()
    for size in range(whole, len(both)):
        path.write_bytes(both[:size])
        spool = _Spool(path)
        assert spool.offsets == {"storage": 8}
        spool.append("storage", second)
        assert [batch for batch, _ in _batches(path)] == [("storage", first), ("storage", second)]


def test_the_last_attempts_file_of_an_earlier_release_is_carried_on(tmp_path):
    for attempt in (2, 10, 1):
        _Spool(tmp_path / f"123.{attempt}.spool").append("storage", m.Log("123", [(1, b"x")], attempt))
    _take_over_older_files(tmp_path)
    assert [(path.name, _Spool(path).offsets) for path in tmp_path.iterdir()] == [("123.0.spool", {"storage": 10})]
