from contextlib import closing

from remote.protocol import limits
from remote.worker.disk.job_log import JobLog

LIMIT = 1 << 20
RECORD_BYTES = 1024


def write(folder, numbers):
    with closing(JobLog(folder)) as log:
        for number in numbers:
            log.append(1, b"%1019d" % number)


def read(folder):
    """The numbers, with None where output was cut."""
    log, offset, found = JobLog(folder), 0, []
    while offset < log.end:
        pieces, offset = log.read(offset)
        found += [int(data) if fd == 1 else None for fd, data in pieces]
    return found


def test_a_log_is_whole_up_to_its_limit_and_then_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES", LIMIT)
    fits = LIMIT // RECORD_BYTES
    write(tmp_path, range(fits))
    assert read(tmp_path) == list(range(fits))
    write(tmp_path, range(fits, 3 * fits))
    found = read(tmp_path)
    assert found == [*range(fits // 16), None, *range(found[fits // 16 + 1], 3 * fits)]
    assert 0.75 * LIMIT < sum(path.stat().st_size for path in tmp_path.iterdir()) <= LIMIT


def test_a_log_that_an_earlier_release_has_cut_opens_and_grows(tmp_path):
    (tmp_path / "log.8388600").write_bytes(b"\x01\0\0\0\x011")
    (tmp_path / "log.8388606").write_bytes(b"\x01\0\0\0\x012")
    write(tmp_path, [3])
    assert read(tmp_path) == [None, 1, 2, 3]


def test_a_tail_starts_at_a_record_whether_it_is_found_in_memory_or_on_disk(tmp_path):
    with closing(JobLog(tmp_path)) as log:
        for number in range(200):
            log.append(1, b"%1019d" % number)
        for reader in (log, log.snapshot(), JobLog(tmp_path)):
            starts = [reader.tail_offset(size) / RECORD_BYTES for size in (0, 1, 1024, 1025, 150 * 1024, 1 << 40)]
            assert starts == [200, 199, 199, 198, 50, 0]


def test_finding_the_end_reads_no_file_and_a_look_into_a_huge_cut_needs_no_memory(tmp_path, monkeypatch):
    for start in (0, 1 << 50):
        (tmp_path / f"log.{start}").write_bytes(b"\x01\0\0\0\x011")
    log = JobLog(tmp_path)
    assert log.tail_offset(1 << 49) == 6
    monkeypatch.delattr("os.pread")
    assert log.tail_offset(0) == log.end
