"""`xparl drain` and `resume`: whether a worker is given new jobs."""

import click

from remote.cli.connecting import cluster_at
from remote.cli.flags import TEXT, address_option
from remote.cli.output import plain
from remote.protocol import messages as m
from remote.protocol.status import WorkerView
from remote.system.host import Address


@click.command()
@click.argument("worker", type=TEXT)
@address_option
def drain(worker: str, address: Address | None) -> None:
    """Let a worker finish its jobs, and give it no more.

    WORKER is an id, the start of one, or a host's name for all the workers there.
    """
    for view, jobs in _set_draining(worker, address, draining=True):
        left = f"{jobs} job(s) still run there" if jobs else "it has no job"
        click.echo(plain(f"Worker {view.id} on {view.hostname} is draining; {left}."))


@click.command()
@click.argument("worker", type=TEXT)
@address_option
def resume(worker: str, address: Address | None) -> None:
    """Let a draining worker take jobs again.

    WORKER is an id, the start of one, or a host's name for all the workers there.
    """
    for view, _ in _set_draining(worker, address, draining=False):
        state = f"is no longer draining, but it {view.reason}" if view.reason else "takes jobs"
        click.echo(plain(f"Worker {view.id} on {view.hostname} {state}."))


def _set_draining(worker: str, address: Address | None, draining: bool) -> list[tuple[WorkerView, int]]:
    """Return each worker that `worker` names, with the number of its jobs."""
    with cluster_at(address) as cluster:
        named = {spec.id for spec in cluster.master.ask(m.Drain(worker, draining), m.Workers).workers}
        view = cluster.master.ask(m.GetStatus(queued=0, ended=0), m.Status).cluster
    return [(one, sum(job.worker == one.id for job in view.jobs)) for one in view.workers if one.id in named]
