"""The file in which a running job's output is kept."""

from remote.batch.spool import _batches, _Spool
from remote.wire import messages as m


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
