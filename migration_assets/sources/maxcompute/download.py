"""Reads one download in parallel row ranges, and counts the rows of each."""

import math
import queue
import threading
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa
import urllib3
from odps.tunnel.pb.errors import DecodeError

from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.sources.maxcompute.client import Client
from migration_assets.sources.maxcompute.streams import Streams

_FEWEST_ROWS_IN_A_RANGE = 10_000
# Lets the downloads carry on while a file is finished.
_QUEUED_BATCHES = 16
_POLL_SECONDS = 0.2
# A lost connection, a wrong checksum, or a reply that ends within a message.
_BROKEN_REPLY = (OSError, EOFError, pa.ArrowInvalid, DecodeError, urllib3.exceptions.HTTPError)


class Download:
    def __init__(
        self,
        client: Client,
        table: str,
        session: Any,
        columns: Mapping[str, Any],
        *,
        is_result: bool,
    ) -> None:
        self._client, self._rows = client, int(session.count)
        compress = client.settings.compress
        self._streams = Streams(table, session, columns, is_result=is_result, compress=compress)
        self._arrivals: queue.Queue[Any] = queue.Queue(_QUEUED_BATCHES)
        self._abandoned = threading.Event()

    def batches(self) -> Generator[Any]:
        """Exactly the rows that Tunnel counted, in no order."""
        share = math.ceil(self._rows / self._client.settings.limits.concurrency)
        size = max(share, _FEWEST_ROWS_IN_A_RANGE)
        starts = range(0, self._rows, size)
        try:
            for start in starts:
                bounds = (start, min(start + size, self._rows))
                threading.Thread(target=self._fetch, args=bounds, daemon=True).start()
            unfinished = len(starts)
            while unfinished:
                self._client.check_not_cancelled()
                with suppress(queue.Empty):
                    arrival = self._arrivals.get(timeout=_POLL_SECONDS)
                    if isinstance(arrival, Exception):
                        raise arrival
                    if arrival is None:
                        unfinished -= 1
                    else:
                        yield arrival
        finally:
            self._abandoned.set()

    def _fetch(self, start: int, end: int) -> None:
        try:
            with self._client.shard_partitions, closing(self._range(start, end)) as batches:
                for batch in batches:
                    if not self._hand_over(batch):
                        return
            self._hand_over(None)
        except Exception as error:  # noqa: BLE001  The reading thread raises it.
            self._hand_over(error)

    def _hand_over(self, arrival: object) -> bool:
        while not self._abandoned.is_set():
            with suppress(queue.Full):
                self._arrivals.put(arrival, timeout=_POLL_SECONDS)
                return True
        return False

    def _range(self, start: int, end: int) -> Generator[Any]:
        """Asks again for whatever a reply lacks. One download keeps its order of rows."""
        patience = self._client.patience()
        while start < end and not self._abandoned.is_set():
            asked_from, cause = start, f"Tunnel sent none of the rows from {start:,} to {end:,}"
            try:
                with closing(self._streams.read(start, end - start)) as batches:
                    for batch in filter(len, batches):
                        if (start := start + len(batch)) > end:
                            raise MigrationError(
                                f"Tunnel sent more than the {end - asked_from:,} rows asked for. "
                                "Run again, or set `read_by_sql: true`."
                            )
                        yield batch
            except (TransientError, *_BROKEN_REPLY) as error:
                cause = f"Tunnel's reply broke off at row {start:,}: {error}"
            if start > asked_from:
                patience.renew()
            else:
                patience.wait(cause)
