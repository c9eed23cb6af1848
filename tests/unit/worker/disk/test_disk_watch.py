import shutil
import threading

from remote.worker.disk import disk_watch
from tests.support.waiting import until


def test_a_disk_is_trouble_for_as_long_as_it_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_watch, "_PERIOD_S", 0.01)
    monkeypatch.setattr(disk_watch, "_SLOW_S", 0.05)
    watch, answers, usage = disk_watch.DiskWatch(tmp_path), threading.Event(), shutil.disk_usage(tmp_path)
    stopped = threading.Event()
    threading.Thread(target=watch.run, args=(stopped,)).start()
    try:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: answers.wait(30) and usage)
        until(lambda: "does not answer" in watch.trouble)
        answers.set()
        until(lambda: not watch.trouble)
    finally:
        stopped.set()
