"""The conditions for sealing a migration, and what a check of one can find."""

import re
from dataclasses import dataclass
from enum import StrEnum

from migration_assets.model.hashing import short_hash


@dataclass(frozen=True)
class Obstacle:
    """A reason not to switch off the source. `cutover --accept` takes its ID."""

    id: str
    # What it concerns: a table, or else a server.
    table: str
    message: str
    # Empty where the message gives it.
    remedy: str


@dataclass(frozen=True)
class CheckNotMade:
    """A check that the user's grants did not allow, where nothing suggests that it would fail."""

    check: str
    server: str
    grant: str


Finding = Obstacle | CheckNotMade


class Check(StrEnum):
    """One condition for sealing. Its value starts the ID of each obstacle that it finds."""

    TABLE_PROBLEM = "table-problem"
    NOT_LOADED = "not-loaded"
    BEHIND = "behind"
    DIFFERENT_ROWS = "different-rows"
    NOT_COMPARED = "not-compared"
    EXTRA_ROWS = "extra-rows"
    DEFINITION = "definition"
    NOT_MIGRATED = "not-migrated"
    VANISHED_TABLE = "vanished-table"
    EXTRA_VIEW = "extra-view"
    STALE_DICTIONARY = "stale-dictionary"
    BUFFERED_ROWS = "buffered-rows"
    DISTRIBUTED_QUEUE = "distributed-queue"
    ASYNC_INSERTS = "async-inserts"
    QUEUE_CONSUMER = "queue-consumer"
    UNFINISHED_MUTATION = "unfinished-mutation"
    PREPARED_TRANSACTION = "prepared-transaction"
    REPLICA_LAG = "replica-lag"
    KEEPER_SESSION = "keeper-session"

    def obstacle(self, subject: object, message: str, remedy: str, *, item: str = "") -> Obstacle:
        """Builds an obstacle. `item` tells apart several that concern one subject."""
        parts = (self.value, str(subject), item)
        return Obstacle(":".join(map(_typable, filter(None, parts))), str(subject), message, remedy)

    def not_made(self, server: object, grant: str) -> CheckNotMade:
        """Records that the check needs `grant`, a whole GRANT statement, on this server."""
        return CheckNotMade(self.value, str(server), grant)


def _typable(text: str) -> str:
    """Returns text that needs no quotes in a shell, and that no other text maps to."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)
    return plain if plain == text else f"{plain[:60]}-{short_hash(text)[:6]}"
