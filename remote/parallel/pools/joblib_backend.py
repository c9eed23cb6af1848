"""Run joblib's tasks on an executor. Importing this module imports joblib."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from joblib import parallel_config
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase


@contextmanager
def using(executor: Executor, workers: int) -> Iterator[None]:
    with parallel_config(backend=_Backend(executor, workers)):
        yield


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, executor: Executor, workers: int) -> None:
        super().__init__()
        self._executor, self._workers = executor, workers
        self._futures: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        n_jobs = n_jobs or self.default_n_jobs
        # For 1, joblib would run the tasks here, and not on the one actor that may have the GPU.
        return n_jobs if n_jobs > 0 else max(self._workers + 1 + n_jobs, 2)

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object]) -> Future[Any]:
        future: Future[Any]
        try:
            future = self._executor.submit(func)
        except Exception as error:  # joblib also submits from callbacks, where an error would leave it waiting
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._futures.copy():
            future.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()
