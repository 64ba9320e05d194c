"""Which source a staging folder belongs to."""

from dataclasses import dataclass
from typing import Literal

from migration_assets.model.hashing import short_hash

# A server's addresses and identities. The last is the one that tells servers apart best.
Names = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    """The servers that count as a staging folder's source."""

    format: Literal[1] = 1
    # Every server that has answered as the source: its replicas and successors too.
    servers: tuple[Names, ...] = ()
    # The servers of other sources, whose commits were in the folder before it had this record.
    others: tuple[Names, ...] = ()

    @property
    def is_shared(self) -> bool:
        return bool(self.others)

    def knows(self, names: Names) -> bool:
        """Returns whether a server has an address or an identity in common with the source's."""
        return any(not set(names).isdisjoint(server) for server in self.servers)

    def seen_by(self, names: Names) -> "SourceRecord":
        """Returns it with the servers that are linked to this one as the source's."""
        pool = list(dict.fromkeys((*self.servers, *self.others)))
        own = SourceRecord(servers=self.servers if self.knows(names) else (names,))
        while linked := [s for s in pool if s not in own.servers and own.knows(s)]:
            own = SourceRecord(servers=(*own.servers, *linked))
        servers = tuple(dict.fromkeys((*own.servers, names)))
        return SourceRecord(servers=servers, others=tuple(s for s in pool if s not in servers))


def is_same_server(recorded: Names, current: Names) -> bool:
    """Returns whether it is the very server, at any address. Older records have fewer names."""
    return current[-1] in recorded or set(recorded) <= set(current)


def server_id(names: Names) -> str:
    """Returns what the setting `accept_source` calls this server."""
    return f"server-{short_hash(names[-1])[:8]}"
