"""Runs tasks in threads, and hands what they report to the caller's thread."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from migration_assets.migration import Migration
from migration_assets.model.errors import CancelledError
from migration_assets.model.outcome import Outcome

_LONGEST_BUNCH = 200


class Tasks:
    def __init__(self, migration: Migration, workers: int = 0) -> None:
        self._migration = migration
        settings = migration.settings
        # Enough that both sides stay busy. Each server's own limit is kept by its connection.
        usual = settings.source.limits.concurrency + settings.target.limits.concurrency
        self.workers = workers or usual
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="migration")
        self._reports: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unfinished = 0

    def report(self, outcome: Outcome) -> None:
        self._reports.put(outcome)

    def submit(self, task: Callable[[], None]) -> None:
        """Tasks may submit further tasks."""
        with self._lock:
            self._unfinished += 1
        self._pool.submit(task).add_done_callback(
            lambda done: self._reports.put(None if done.cancelled() else done.exception())
        )

    def outcomes(self) -> Iterator[list[Outcome]]:
        """In bunches, as they come. An interrupt here stops the statements on the servers."""
        try:
            while self._unfinished:
                bunch: list[Outcome] = []
                while self._unfinished and len(bunch) < _LONGEST_BUNCH:
                    if bunch and self._reports.empty():
                        break
                    item = self._reports.get()
                    if isinstance(item, BaseException) and not isinstance(item, CancelledError):
                        raise item
                    if item is None or isinstance(item, BaseException):
                        with self._lock:
                            self._unfinished -= 1
                    else:
                        bunch.append(item)
                if bunch:
                    yield bunch
        except BaseException:
            self._migration.cancel()
            raise
        finally:
            self._pool.shutdown(cancel_futures=True)
