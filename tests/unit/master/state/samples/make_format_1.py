"""Made format_1.db, which every later release must open whole. Never make it anew: add a sample for a new format.

python -m tests.unit.master.samples.make_format_1 FILE
"""

import sys
from pathlib import Path

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, Ending, Group, Interface, JobSpec, Place, Report
from tests.support.decisions import Rig, needs, worker_spec


def fill(store):
    rig = Rig(store, blobs={"a" * 64, "b" * 64})
    ann = rig.member("ann").attach("c-ann")
    worker = rig.member("node", "worker").register(worker_spec("w", cpu=4, gpus=2, first_index=10))
    ann.submit(
        "running",
        needs(cpu=0.5, gpu=0.25, gpu_gib=6, gib=2, gpu_model="a100", host="w"),
        interface=Interface(("main.Learner",), ("step", "stream"), ("stream",), False, 2, 3),
        name="学习者",
        detached=True,
        start_timeout_s=float("inf"),
        waits_if_unfit=True,
        python=b"/opt/\xff/python",
        python_required=True,
        python_version="3.11.7",
        env=((b"SEED", b"1"),),
        cwd=b"/data",
        bundle="a" * 64,
        constructor="b" * 64,
    )
    worker.end("running", cause="crashed")
    worker.ask(m.Reported(Report("running", 2, Place(4321, 7000, b"/run/a", (10,), False, 5.0))))
    for job in ("succeeded", "failed", "dying"):
        ann.submit(job)
    worker.end("succeeded")
    worker.ask(m.Reported(Report("failed", 1, ending=Ending("crashed", "was killed", 139, 11, "oops\n"), gone=True)))
    ann.ask(m.Cancel("dying"))
    for rank in range(2):
        ann.submit(f"rank-{rank}", needs(gpu=1), group=Group("g", 2, rank, 2))
    ann.submit("cancelled", needs(cpu=4))
    ann.ask(m.Cancel("cancelled"))
    command = Command(environment="b" * 64, time_limit_s=60, retries=2, after=("running",), image="i", data_image="d")
    template = JobSpec("template", "sweep", needs(cpu=1, container=True), bundle="a" * 64, command=command)
    rig.stall(100, noticed=False)
    ann.ask(m.SubmitCommands(template, [m.Task("command", (b"run", b"\xff.mx3"), b"\xff.mx3")]))
    ann.submit("charged", needs())
    worker.end("charged")


if __name__ == "__main__":
    sample = Store(Path(sys.argv[1]))
    fill(sample)
    sample.close()
