import hashlib
import os
from unittest import mock

import pytest

from remote.files.blobs import BlobFolder
from remote.master.services.blob_service import BlobService
from remote.protocol import limits
from remote.protocol import messages as m
from remote.transport.listener import Peer

PEER, DIGEST = Peer(b"1", b"key"), hashlib.sha256(b"abcdef").hexdigest()


@pytest.fixture
def service(tmp_path):
    service = BlobService(BlobFolder(tmp_path))
    assert service.answer(PEER, m.PutBlob(DIGEST, 6, 0, b"abc")) == m.BlobChunk(3)
    return service


def test_a_blob_can_be_read_only_once_it_is_whole(service):
    assert isinstance(service.answer(Peer(b"2", b"key"), m.GetBlob(DIGEST)), m.Refused)
    assert service.answer(PEER, m.PutBlob(DIGEST, 6, 3, b"def")) == m.Done()
    assert service.answer(PEER, m.GetBlob(DIGEST, 2)) == m.BlobChunk(6, b"cdef")


@pytest.mark.parametrize(
    ("piece", "words"),
    [
        (m.PutBlob(DIGEST, 6, 3, b"xyz"), "SHA-256 does not match"),
        (m.PutBlob(DIGEST, 6, 4, b"ef"), "out of order"),
        (m.PutBlob(DIGEST, limits.BUNDLE_BYTES + 1, 3, b"def"), "over the limit"),
    ],
)
def test_a_bad_piece_is_refused_and_leaves_no_file(service, tmp_path, piece, words):
    assert words in service.answer(PEER, piece).text
    assert list(tmp_path.iterdir()) == []


def test_uploads_keep_to_the_limit_without_listing_the_folder_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOB_STORE_BYTES", 10)
    (tmp_path / DIGEST).write_bytes(b"abcdef")
    service = BlobService(BlobFolder(tmp_path))
    with mock.patch.object(BlobFolder, "_listing", autospec=True, side_effect=BlobFolder._listing) as listing:
        puts = [m.PutBlob(hashlib.sha256(data).hexdigest(), 2, 0, data) for data in (b"11", b"22", b"33")]
        assert [type(service.answer(PEER, put)) for put in puts] == [m.Done, m.Done, m.Refused]
    assert listing.call_count == 1


def test_a_blob_and_its_name_are_on_the_disk_before_the_answer(service, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    assert service.answer(PEER, m.PutBlob(DIGEST, 6, 3, b"def")) == m.Done()
    assert synced == [(tmp_path / DIGEST).stat().st_ino, tmp_path.stat().st_ino]
