import hashlib

import pytest

from remote.master.blob_service import BlobService
from remote.wire import limits
from remote.wire import messages as m
from remote.wire.blobs import BlobFolder
from remote.wire.listener import Peer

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
