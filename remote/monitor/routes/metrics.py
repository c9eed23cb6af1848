"""The route that gives the cluster's state in Prometheus's text format. The names and labels are public."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import summary
from remote.monitor.cluster_cache import ClusterCache
from remote.monitor.master_connection import MasterDown
from remote.monitor.replies import cache_of
from remote.protocol.records import JobState
from remote.protocol.status import ClusterView, GpuView, ValuesView


class _Gauges(Collector):
    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        try:
            view = self._cache.listing.get()
        except MasterDown:
            view = None
        yield _gauge("master_up", "1 if the master answers. If not, this is the only metric.", [({}, int(bool(view)))])
        if view:
            yield from _of_cluster(view)
            yield from _of_users(view)
            yield from _of_workers(view)
            holders = [client for client in view.clients if client.values.count]
            yield from _of_values("client", [({"client": c.id, "user": c.user}, c.values) for c in holders])


def _gauge(name: str, meaning: str, values: Iterable[tuple[dict[str, str], float | None]]) -> Metric:
    family = GaugeMetricFamily(f"xparl_{name}", meaning)
    for labels, value in values:
        if value is not None:
            family.add_sample(family.name, labels, float(value))
    return family


def _of_cluster(view: ClusterView) -> Iterator[Metric]:
    for name, unit, noun, total in (
        ("cpus", "", "CPUs", view.cpu),
        ("gpus", "", "GPUs", view.gpu),
        ("memory", "_bytes", "Memory", view.memory),
    ):
        yield _gauge(f"{name}{unit}", f"{noun} that the workers offer.", [({}, total.total)])
        yield _gauge(f"{name}_free{unit}", f"{noun} that a new job could book.", [({}, total.free)])
        yield _gauge(f"{name}_booked{unit}", f"{noun} that jobs have booked.", [({}, total.booked)])
    workers = Counter({"ready": 0, "draining": 0, "unavailable": 0, "away": 0})
    workers.update(worker.state for worker in view.workers)
    jobs = dict.fromkeys(get_args(JobState), 0) | view.job_counts
    yield _gauge("workers", "Workers, by state.", [({"state": state}, count) for state, count in workers.items()])
    yield _gauge("jobs", "Jobs that the master remembers.", [({"state": state}, n) for state, n in jobs.items()])
    yield _gauge("clients", "Connected programs.", [({}, len(view.clients))])


def _of_users(view: ClusterView) -> Iterator[Metric]:
    users = [({"user": holder.user}, holder) for holder in summary.holders(view)]
    yield _gauge("user_cpus", "CPUs that the user's jobs hold.", [(at, holder.cpu) for at, holder in users])
    yield _gauge("user_gpus", "GPUs that the user's jobs hold.", [(at, holder.gpu) for at, holder in users])
    yield _gauge("user_running_jobs", "The user's running jobs.", [(at, holder.running) for at, holder in users])


def _of_workers(view: ClusterView) -> Iterator[Metric]:
    workers = [({"worker": worker.id, "host": worker.hostname}, worker) for worker in view.workers]
    yield _gauge("worker_cpu_load_ratio", "Measured CPU load.", [(at, w.cpu_percent / 100) for at, w in workers])
    yield _gauge("worker_memory_used_bytes", "Measured memory in use.", [(at, w.memory_used) for at, w in workers])
    yield _gauge("worker_end_time_seconds", "When its allocation ends.", [(at, w.ends_at) for at, w in workers])
    states = [(at | {"state": worker.state, "origin": worker.origin}, 1) for at, worker in workers]
    yield _gauge("worker_info", "Always 1. The labels give the worker's state, and what started it.", states)
    yield from _of_values("worker", [(at, worker.values) for at, worker in workers])
    gpus = [(at | {"gpu": str(gpu.index), "model": gpu.model}, gpu) for at, worker in workers for gpu in worker.gpus]
    busy = [(at, gpu.utilisation / 100) for at, gpu in gpus if gpu.utilisation is not None]
    yield _gauge("gpu_utilisation_ratio", "The GPU's measured utilisation.", busy)
    for name, meaning, field in (
        ("booked_ratio", "The share of the GPU that jobs have booked.", "booked"),
        ("memory_bytes", "The GPU's memory.", "memory"),
        ("memory_used_bytes", "The GPU's memory in use.", "memory_used"),
        ("memory_outside_bytes", "The GPU's memory that processes outside the cluster hold.", "memory_outside"),
        ("temperature_celsius", "The GPU's temperature.", "temperature"),
        ("lost", "1 if the GPU no longer answers.", "lost"),
    ):
        yield _gauge(f"gpu_{name}", meaning, [(at, getattr(gpu, field)) for at, gpu in gpus])
    yield from _of_sharing(gpus)


def _of_values(holder: str, values: list[tuple[dict[str, str], ValuesView]]) -> Iterator[Metric]:
    for name, meaning, field in (
        ("values", f"The {holder}'s stored values.", "count"),
        ("values_memory_bytes", f"The memory that the {holder}'s values take.", "memory"),
        ("values_disk_bytes", f"The disk space that the {holder}'s values take.", "disk"),
    ):
        yield _gauge(f"{holder}_{name}", meaning, [(at, getattr(held, field)) for at, held in values])


def _of_sharing(gpus: list[tuple[dict[str, str], GpuView]]) -> Iterator[Metric]:
    """Jobs are counted and not named, since each id in a label would make a time series of its own."""
    counts = []
    for at, gpu in gpus:
        normal = len(gpu.jobs) - len(gpu.high) - len(gpu.low)
        for priority, count in (("high", len(gpu.high)), ("normal", normal), ("low", len(gpu.low))):
            counts.append((at | {"priority": priority}, count))
    yield _gauge("gpu_jobs", "Jobs on the GPU, by priority.", counts)
    throttles = [(at, gpu.throttle) for at, gpu in gpus if gpu.throttle]
    states = [(at | {"state": throttle.state}, 1) for at, throttle in throttles]
    yield _gauge("gpu_throttle_info", "1 while a low job is beside a high one. A label gives the state.", states)
    shares = [(at, throttle.share) for at, throttle in throttles]
    yield _gauge("gpu_low_share_ratio", "The part of the time in which the low job may run.", shares)
    speeds = [(at, throttle.speed) for at, throttle in throttles]
    yield _gauge("gpu_high_speed_ratio", "The high job's speed, as a part of its speed alone.", speeds)


def metrics(request: Request) -> Response:
    return Response(generate_latest(_Gauges(cache_of(request))), media_type="text/plain; version=0.0.4")


ROUTES = [Route("/metrics", metrics)]
