"""`xparl status`: the cluster's workers, clients and jobs, as tables or as JSON."""

import time
from collections.abc import Sequence

import click

from remote.access import find_master
from remote.cli.connecting import NO_CLUSTER, cluster_at, find_address
from remote.cli.flags import address_option, json_option
from remote.cli.output import print_json, print_table
from remote.protocol import messages as m
from remote.protocol.status import ClusterView, FunctionView, Total
from remote.resources import format_duration, format_size
from remote.system.host import Address


@click.command()
@address_option
@json_option
@click.option("--watch", is_flag=True, help="Show an overview, and keep it up to date until Ctrl-C.")
def status(address: Address | None, as_json: bool, watch: bool) -> None:
    """Show the cluster's workers, clients and jobs."""
    if watch and as_json:
        raise click.UsageError("--watch is for people and --json for programs; give only one")
    if address is None and find_master.default_address() is None:
        click.echo(NO_CLUSTER, err=as_json)
        raise SystemExit(1)
    if watch:
        from remote.cli.commands.status_watch import keep_showing

        keep_showing(find_address(address))
        return
    with cluster_at(address) as cluster:
        query = m.FULL_STATUS if as_json else m.GetStatus(queued=30, ended=10, functions=True)
        view = cluster.master.ask(query, m.Status).cluster
    if as_json:
        print_json(view)
        return
    click.echo(headline(view))
    for part in tables(view):
        click.echo()
        print_table(*part)


def headline(view: ClusterView) -> str:
    return (
        f"# Cluster {view.address} has {_used(view.cpu)} used cpus, {view.cpu.free} vacant cpus, "
        f"{_used(view.gpu)} used_gpus, {view.gpu.free} vacant_gpus."
    )


def tables(view: ClusterView) -> list[tuple[str, Sequence[str], Sequence[Sequence[object]]]]:
    """Return the title, the headers and the rows of each table that is not empty."""
    now = time.time()
    workers = [
        (
            worker.id,
            worker.hostname,
            f"{worker.state}: {worker.reason}" if worker.reason else worker.state,
            f"{_used(worker.cpu)}/{worker.cpu.total}",
            f"{_used(worker.gpu)}/{worker.gpu.total}",
            f"{format_size(_used(worker.memory))}/{format_size(worker.memory.total)}",
            _used(worker.slots),
            ", ".join(sorted({gpu.model for gpu in worker.gpus})) or None,
        )
        for worker in view.workers
    ]
    clients = [
        (client.id, client.user, client.hostname, client.actors, _age(now - client.connected_at), client.script)
        for client in view.clients
    ]
    functions = [
        (client.id, each.name, each.waiting, each.running, each.done, each.failed, each.cancelled, _mean_time(each))
        for client in view.clients
        for each in client.functions
    ]
    values = [
        (client.id, client.values.count, format_size(client.values.memory), format_size(client.values.disk))
        for client in view.clients
        if client.values.count
    ]
    jobs = []
    for job in view.jobs:
        age = _age(job.duration_s(now))
        jobs.append((job.id, job.name, job.user, job.state, job.hostname, job.n_cpu, job.n_gpu, age, job.reason))
    unfetched = [
        (worker.id, worker.hostname, worker.unfetched_jobs, format_size(worker.unfetched_bytes), "see `xparl doctor`")
        for worker in view.workers
        if worker.unfetched_jobs
    ]
    counts = ", ".join(f"{count} {state}" for state, count in view.job_counts.items() if count)
    parts = (
        ("Workers", ("ID", "HOST", "STATE", "CPUS", "GPUS", "MEMORY BOOKED", "JOBS", "GPU MODELS"), workers),
        ("Resources", ("NAME", "WORKER", "HOST", "BOOKED", "HELD BY"), _resource_rows(view)),
        ("Clients", ("ID", "USER", "HOST", "ACTORS", "AGE", "SCRIPT"), clients),
        ("Functions", ("CLIENT", "NAME", "WAITING", "RUNNING", "DONE", "FAILED", "CANCELLED", "MEAN TIME"), functions),
        ("Values", ("CLIENT", "COUNT", "IN MEMORY", "ON DISK"), values),
        (f"Jobs ({counts})", ("ID", "NAME", "USER", "STATE", "HOST", "CPUS", "GPUS", "TIME", "REASON"), jobs),
        ("Unfetched files", ("ID", "HOST", "ENDED JOBS", "SIZE", ""), unfetched),
    )
    return [part for part in parts if part[2]]


def _resource_rows(view: ClusterView) -> list[tuple[object, ...]]:
    """Return a row for each custom resource of each worker, with the first few jobs that hold it."""
    holders: dict[tuple[str | None, str], list[str]] = {}
    for job in view.jobs:
        for name in job.resources if job.state == "running" else ():
            holders.setdefault((job.worker, name), []).append(job.id)
    rows: list[tuple[object, ...]] = []
    for worker in view.workers:
        for name, total in worker.resources.items():
            jobs = holders.get((worker.id, name), [])
            held_by = ", ".join(jobs[:4]) + (f" and {len(jobs) - 4} more" if len(jobs) > 4 else "")
            rows.append((name, worker.id, worker.hostname, f"{total.booked}/{total.total}", held_by or None))
    return sorted(rows)


def _used(total: Total) -> float:
    used = round(total.booked, 4)
    return int(used) if used == int(used) else used


def _mean_time(function: FunctionView) -> str | None:
    if function.mean_s is None:
        return None
    return format_duration(function.mean_s) if function.mean_s >= 1 else f"{round(function.mean_s * 1000, 3):g} ms"


def _age(seconds: float) -> str:
    return format_duration(round(max(seconds, 0)))
