"""Paging through a worker's real log."""

import random

import pytest

from remote.monitor import log_reader
from remote.monitor.log_reader import LogReader
from remote.protocol import messages as m
from remote.worker.disk.job_log import JobLog


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(log_reader, "PAGE_BYTES", 20_000)
    monkeypatch.setattr(log_reader, "PAGE_LINES", 50)
    log = JobLog(tmp_path)
    yield log
    log.close()


def reader_of(log, asked):
    def ask(question):
        asked.append(question)
        return m.Log("job", *log.read(question.offset if question.tail is None else log.tail_offset(question.tail)))

    return LogReader("job", ask)


def backwards(reader):
    pages = [reader.before(reader.end())]
    while pages[0].start:
        pages.insert(0, reader.before(pages[0].start))
    return pages


def test_pages_join_up_in_both_directions_while_the_log_grows(log):
    rng = random.Random(0)
    pieces = [(rng.choice((1, 2)), rng.randbytes(rng.randrange(1, 3000))) for _ in range(300)]
    pieces = [(fd, data.replace(b"\n", b"\r") if number > 150 else data) for number, (fd, data) in enumerate(pieces)]
    for piece in pieces:
        log.append(*piece)
    reader = reader_of(log, [])
    pages = [reader.before(reader.end())]
    while pages[0].start:
        log.append(1, b"later")
        pages.insert(0, reader.before(pages[0].start))
    assert [piece for page in pages for piece in page.pieces] == pieces
    assert max(page.end - page.start for page in pages) < 26_000
    assert max(sum(data.count(b"\n") for _, data in page.pieces) for page in pages) < 80
    assert all(reader.after(page.start).pieces[0] == page.pieces[0] for page in pages)
    offset, read = 0, []
    while (page := reader.after(offset)).pieces:
        offset, read = page.end, read + page.pieces
    assert read[:300] == pieces


def test_a_long_stretch_that_was_cut_from_the_log_is_crossed_in_few_questions(log, tmp_path):
    log.append(1, b"the start\n")
    (far := tmp_path / "far").mkdir()
    (other := JobLog(far)).append(1, b"the end\n")
    other.close()
    (far / "log.0").rename(tmp_path / f"log.{1 << 34}")
    asked = []
    text = b"".join(data for page in backwards(reader_of(JobLog(tmp_path), asked)) for _, data in page.pieces)
    assert text.startswith(b"the start\n") and text.endswith(b"the end\n") and text.count(b"was cut") == 1
    assert len(asked) < 100
