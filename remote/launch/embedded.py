"""The embedded cluster's process: a master and a worker, on loopback, for as long as its parent lives.

Run as `python -m`, by `remote.client.embedded`.
"""

from __future__ import annotations

import gc

if __name__ == "__main__":  # imports leave next to no garbage, and looking for it takes a twentieth of their time
    gc.disable()

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from remote._version import VERSION
from remote.access.find_master import Access
from remote.client.embedded import EmbeddedReady, EmbeddedRequest, clear_away
from remote.exceptions import ClusterError
from remote.home import rescue
from remote.job import template
from remote.protocol.messages import Welcome
from remote.protocol.records import Settings, printable
from remote.resources import UNIT, format_count
from remote.system import host, linux
from remote.transport import sockets
from remote.worker.jobs import templates
from remote.worker.jobs.preforked_template import PreforkedTemplate
from remote.worker.options import WorkerOptions


def main(request: EmbeddedRequest) -> None:
    folder = Path(os.fsdecode(request.folder))
    sockets.raise_descriptor_limit()
    template_key, preforked = templates.default_template_key(), None
    if template_key.python == sys.executable:
        preforked = PreforkedTemplate(templates.environment(template_key), _warm_up, template.serve)
    logging.basicConfig(level=logging.ERROR, format="xparl embedded cluster: %(message)s")
    try:
        _serve(request, folder, preforked)
    except (ClusterError, OSError) as error:
        _say(EmbeddedReady(error=printable(str(error))))
    finally:
        clear_away(folder, rescue.place())
    os._exit(0)


def _warm_up() -> None:
    template.warm_up(templates.ALWAYS_PRELOADED)
    gc.enable()
    linux.trim_heap()


def _serve(request: EmbeddedRequest, folder: Path, preforked: PreforkedTemplate | None) -> None:
    # Only now, so that the template neither waits for these nor carries them.
    from remote.master.server import Master
    from remote.worker.server import Worker

    gc.enable()
    settings = Settings(host=host.LOOPBACK)
    master = Master(folder, 0, settings, durable=False)
    broken = threading.Event()
    threading.Thread(target=_run_master, args=(master.run, broken), name="xparl-master", daemon=True).start()
    access = Access(master.address, master.token, master.token.secret)
    welcome = Welcome("", "owner", settings, host.machine_id(), VERSION, time.time())
    options = WorkerOptions(cpu=request.cpu, gpu_num="all" if request.gpu_num is None else request.gpu_num)
    worker = Worker(access, welcome, options, folder)
    if preforked:
        worker.adopt(preforked)
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    threading.Thread(
        target=_outlive, args=(request.parent_pid, broken, worker.stop), name="xparl-parent", daemon=True
    ).start()
    offer = f"{format_count(worker.spec.cpu, 'CPU')} and {format_count(len(worker.spec.gpus) * UNIT, 'GPU')}"
    remarks = worker.remarks if request.gpu_num != 0 else []
    linux.trim_heap()
    worker.run(
        lambda: _say(EmbeddedReady("", master.port, master.token.reveal(), offer, remarks)), check_template=False
    )


def _run_master(run: Callable[[], None], broken: threading.Event) -> None:
    """Nobody will start this master again, so the whole cluster ends with it."""
    try:
        with contextlib.suppress(ClusterError):  # it has logged its report
            run()
    finally:
        broken.set()


def _outlive(parent_pid: int, broken: threading.Event, stop: Callable[[], None]) -> None:
    """A pipe would be held open by the parent's forked children, and a death signal fires when a mere thread ends."""
    while os.getppid() == parent_pid and not broken.wait(0.25):
        pass
    stop()


def _say(ready: EmbeddedReady) -> None:
    try:
        os.write(1, msgspec.json.encode(ready) + b"\n")
    except BrokenPipeError:  # the parent has heard from us already, or is gone
        pass


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=EmbeddedRequest))
