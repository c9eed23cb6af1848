"""`xparl doctor`: can this machine use the cluster, and does every worker agree with it?"""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import click
import msgspec

from remote._version import VERSION
from remote.cli.commands import doctor_unfetched as unfetched
from remote.cli.connecting import ClusterSession, cluster_at
from remote.cli.flags import address_option, json_option
from remote.cli.output import plain, print_json
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec
from remote.resources import GIB, UNIT, format_size
from remote.system import host
from remote.system.host import Address
from remote.transport.connection import TransportError
from remote.transport.routing import Routing
from remote.transport.session import Session, routing_for

_PORT_TIMEOUT_S = 4.0
_WORKER_TIMEOUT_S = 8.0
"""Long enough to try a direct connection, and then the master's relay."""
_MAX_CLOCK_SKEW_S = 5.0
_FILES_PER_JOB = 8
_RELAY_FIX = "none is needed if the master reaches the jobs' ports; `xparl doctor` on its machine checks them"
_SAME_RELEASE = "install the same release of xparl on both machines"


class Finding(msgspec.Struct):
    result: Literal["ok", "warning", "failed"]
    subject: str
    text: str
    fix: str = ""


@click.command()
@address_option
@json_option
def doctor(address: Address | None, as_json: bool) -> None:
    """Check the connections to the master, the workers and their jobs, and versions, clocks, limits and GPUs.

    It also lists the files that jobs wrote and nobody has fetched.
    """
    folders: dict[str, tuple[str, list[m.JobFolder]]] = {}
    try:
        with cluster_at(address) as cluster, ThreadPoolExecutor(16) as threads:
            findings = list(_check_master(cluster))
            workers = cluster.master.ask(m.GetWorkers(), m.Workers).workers
            if not workers:
                findings.append(Finding("warning", "cluster", "has no worker", "run `xparl connect` on a machine"))
            access = cluster.access
            routing = routing_for(access.address.resolved(), access.token, lambda _: None, cluster.welcome)
            for found in threads.map(lambda worker: _check_worker(cluster, routing, worker, folders), workers):
                findings += found
            for hostname, kept in sorted(folders.values(), key=lambda pair: pair[0]):
                remarks = unfetched.on_worker(hostname, kept, cluster.welcome.user, in_full=as_json)
                findings += [Finding("warning", *remark) for remark in remarks]
            if relayed := sum(map(routing.is_relayed, workers)):
                text = f"{relayed} of {len(workers)} worker(s) are reached through the master's relay, which is slower"
                findings.append(Finding("warning", "cluster", text, _RELAY_FIX))
    except ClusterError as error:
        unreachable = "see that `xparl start` runs there, and that its firewall lets the port through"
        findings = [Finding("failed", "master", str(error), _fix_for(error, unreachable))]
    findings += [Finding("warning", *remark) for remark in unfetched.in_the_home(folders)]
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        click.echo(plain(f"{finding.result:<8} {finding.subject}: {finding.text}"))
        if finding.fix:
            click.echo(plain(f"{'':<8} Fix: {finding.fix}"))
    raise SystemExit(any(finding.result == "failed" for finding in findings))


def _fix_for(error: ClusterError, unreachable: str) -> str:
    if isinstance(error, m.VersionMismatch):
        return _SAME_RELEASE
    if isinstance(error, TransportError) and error.kind in ("unreachable", "closed"):
        return unreachable
    if isinstance(error, Refusal) and error.code not in ("revoked", "forbidden"):
        return "mend what the error names on that machine; the address and the token are right"
    return "check the address, and run `xparl login HOST:PORT` with a user's token from the cluster's owner"


def _check_master(cluster: ClusterSession) -> Iterator[Finding]:
    asked = time.time()
    welcome = cluster.master.ask(m.Hello(), m.Welcome)
    yield Finding("ok", "master", f"reached at {cluster.access.address} as {welcome.user}")
    yield from _check_agreement("master", welcome.version, welcome.time, asked)


def _check_agreement(subject: str, version: str, clock: float, asked: float) -> Iterator[Finding]:
    if version != VERSION:
        yield Finding("warning", subject, f"runs xparl {version}, and this machine {VERSION}", _SAME_RELEASE)
    skew = max(asked - clock, clock - time.time())
    if skew > _MAX_CLOCK_SKEW_S:
        text = f"its clock is {skew:.0f} s from ours, so times in listings and of files will mislead"
        yield Finding("warning", subject, text, "run a time service, such as chrony, on both machines")


def _check_worker(
    cluster: ClusterSession, routing: Routing, worker: WorkerSpec, folders: dict[str, tuple[str, list[m.JobFolder]]]
) -> list[Finding]:
    """Also add the worker's host name and unfetched jobs to `folders`, by storage id, since workers may share one."""
    subject, ip = f"worker {worker.id} on {worker.hostname}", host.worker_ip(worker, cluster.access.address.resolved())
    access, asked = cluster.access, time.time()
    try:
        with Session.with_worker(worker, access.address, access.call_secret, _WORKER_TIMEOUT_S, routing) as session:
            health = session.ask(m.Examine(), m.Health)
            findings = list(_check_agreement(subject, health.version, health.time, asked))
            # A job that has just ended leaves a closed port, so one miss is asked about again.
            direct = not routing.is_relayed(worker)
            blocked = direct and _blocked_port(ip, health) and _blocked_port(ip, session.ask(m.Examine(), m.Health))
            folders[worker.storage] = worker.hostname, session.ask(m.ListFolders(), m.Folders).folders
    except ClusterError as error:
        fix = f"start it with --port_range A-B and open those ports; if {ip} is the wrong address, give --advertise IP"
        return [Finding("failed", subject, str(error), _fix_for(error, fix))]
    if blocked:
        first, last = health.port_range
        ports = f"ports {first}-{last}" if first else "a range of ports, and start the worker with --port_range A-B"
        text = f"job port {ip}:{blocked} cannot be reached"
        may_relay = routing.order(worker) != (False,)
        if may_relay:
            text += ", so calls go through the master's relay, if the master reaches it"
        findings.append(Finding("warning" if may_relay else "failed", subject, text, f"in its firewall, open {ports}"))
    findings += _check_health(subject, worker, health)
    how = f"at {ip}:{worker.port}; job ports," if direct else "through the master;"
    return findings or [Finding("ok", subject, f"reached {how} versions, clock, limits and GPUs agree")]


def _check_health(subject: str, worker: WorkerSpec, health: m.Health) -> Iterator[Finding]:
    first, last = health.port_range
    job_ports = last - first - bool(worker.sealed_port)
    if first and job_ports < worker.cpu // UNIT:
        text = f"has ports for {job_ports} jobs, fewer than its CPUs"
        yield Finding("warning", subject, text, "widen --port_range")
    if health.python != host.PYTHON_VERSION:
        text = f"runs Python {health.python}, and this machine {host.PYTHON_VERSION}; code cannot cross minor versions"
        fix = f"run the worker under Python {host.PYTHON_VERSION}, set XPARL_PYTHON there, or use the `python` option"
        yield Finding("failed", subject, text, fix)
    if health.open_files < _FILES_PER_JOB * worker.slots:
        text = f"may open {health.open_files} files, too few for {worker.slots} jobs"
        yield Finding("warning", subject, text, "raise the hard limit (`ulimit -Hn`), or lower --max_jobs")
    if health.disk_free < GIB:
        text = f"has {format_size(health.disk_free)} of disk left for logs and files"
        fix = "free some space, fetch or discard files, shorten --keep, or move it with --state_dir"
        yield Finding("warning", subject, text, fix)
    for index in health.silent_gpus:
        fix = "check `nvidia-smi` there, or leave it out of --gpu"
        yield Finding("failed", subject, f"GPU {index} does not answer", fix)


def _blocked_port(ip: str, health: m.Health) -> int | None:
    for port in health.job_ports:
        try:
            socket.create_connection((ip, port), _PORT_TIMEOUT_S).close()
        except OSError:
            return port
    return None
