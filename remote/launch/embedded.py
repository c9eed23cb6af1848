"""The program of an embedded cluster: a master and a worker on loopback, for as long as the parent process lives.

`remote.client.embedded` runs this module with `python -m`.
"""

import gc

if __name__ == "__main__":  # Imports leave little garbage, and looking for it takes a twentieth of their time.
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
from remote.client.embedded import EmbeddedReady, EmbeddedRequest, remove_keeping_unfetched
from remote.exceptions import ClusterError
from remote.home import locations, rescue
from remote.job import template
from remote.protocol.messages import Welcome
from remote.protocol.records import Settings, printable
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
        _answer(EmbeddedReady(error=printable(str(error))))
    finally:
        remove_keeping_unfetched(folder, rescue.unfetched_folder())
    os._exit(0)


def _warm_up() -> None:
    template.warm_up(*templates.PRELOADED_FOR_ACTORS)
    gc.enable()
    linux.trim_heap()


def _serve(request: EmbeddedRequest, folder: Path, preforked: PreforkedTemplate | None) -> None:
    # These are imported after the template has forked, so that it neither waits for them nor carries them.
    from remote.launch.daemons.config import describe_offer
    from remote.master.server import Master
    from remote.worker.server import Worker

    gc.enable()
    settings = Settings(host=host.LOOPBACK)
    master = Master(folder, 0, settings, durable=False)
    master_ended = threading.Event()
    threading.Thread(target=_run_master, args=(master.run, master_ended), name="xparl-master", daemon=True).start()
    access = Access(master.address, master.token, master.token.secret)
    welcome = Welcome("", "owner", settings, host.machine_id(), VERSION, time.time())
    size = request.size
    options = WorkerOptions(
        cpu=size.cpu,
        gpu_num="all" if size.gpu_num is None else size.gpu_num,
        custom=size.custom or (),
        package_cache=str(locations.host_folder() / "packages"),  # The next program need not install them again.
    )
    worker = Worker(access, welcome, options, folder)
    if preforked:
        worker.adopt(preforked)

    def watch_parent() -> None:
        # This polls, since the parent's forked children would hold a pipe open, and a parent-death signal is also
        # sent when just one of the parent's threads ends.
        while os.getppid() == request.parent_pid and not master_ended.wait(0.25):
            pass
        worker.stop()

    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    threading.Thread(target=watch_parent, name="xparl-parent", daemon=True).start()
    offer = describe_offer(worker.spec.cpu, worker.spec.gpus, worker.spec.custom)
    remarks = worker.remarks if size.gpu_num != 0 else []
    linux.trim_heap()
    worker.run(
        lambda: _answer(EmbeddedReady("", master.port, master.token.reveal(), offer, remarks)), check_template=False
    )


def _run_master(run: Callable[[], None], master_ended: threading.Event) -> None:
    """Nobody will start this master again, so the whole cluster ends with it."""
    try:
        with contextlib.suppress(ClusterError):  # The master has logged the error.
            run()
    finally:
        master_ended.set()


def _answer(ready: EmbeddedReady) -> None:
    with contextlib.suppress(BrokenPipeError):  # The parent has had its answer already, or is gone.
        os.write(1, msgspec.json.encode(ready) + b"\n")


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=EmbeddedRequest))
