import os
import tempfile

from remote.system import host
from remote.worker.disk.socket_folder import SocketFolder


def test_a_worker_removes_only_the_abandoned_folders_of_its_own_host(monkeypatch):
    def folder_of(boot, locked):
        monkeypatch.setattr(host, "boot_id", lambda: boot)
        folder = SocketFolder()
        if not locked:  # which is also how another host's lock looks on NFS
            os.close(folder._fd)
        return folder

    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        monkeypatch.setattr(tempfile, "tempdir", shared)
        made = [folder_of(*how) for how in (("far", False), ("near", True), ("near", False), ("near", True))]
        assert [folder.path.exists() for folder in made] == [True, True, False, True]
        made[1].close()
        made[3].close()
