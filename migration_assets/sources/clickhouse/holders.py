"""Decides which servers a table is read from, so that each row is read once and is current."""

from collections.abc import Mapping, Sequence

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.replicas import (
    ReplicaState,
    are_replicas,
    most_current,
    read_replica_states,
)
from migration_assets.clickhouse.system_tables import Entry
from migration_assets.clickhouse.topology import Shard
from migration_assets.model.errors import AccessError, MigrationError, UnreachableError
from migration_assets.model.table import TableName

# A table as each listed shard shows it.
Copies = list[tuple[Shard, Entry]]


class HolderFinder:
    """Asks each server once about all the Replicated tables among `copies`."""

    def __init__(self, copies: Mapping[TableName, Copies]) -> None:
        self._names = {name for name, own in copies.items() if _is_replicated(own[0][1])}
        self._states: dict[Node, dict[TableName, ReplicaState | None]] = {}
        self._silent: set[Node] = set()
        self._shards: dict[tuple[tuple[Node, ...], ...], Shard] = {}

    def shards_of(self, copies: Copies) -> list[Shard]:
        """Returns the table's shards. Hosts that are listed side by side may be replicas."""
        groups: list[Copies] = []
        for copy in copies:
            group = next((g for g in groups if any(self._hold_same(copy, c) for c in g)), None)
            if group is None:
                groups.append([copy])
            else:
                group.append(copy)
        return [self._shard(group) for group in groups]

    def _hold_same(self, one: tuple[Shard, Entry], other: tuple[Shard, Entry]) -> bool:
        nodes, entries = (one[0].node, other[0].node), (one[1], other[1])
        if nodes[0].identity == nodes[1].identity:
            return True
        if all(entry.engine.startswith("Shared") for entry in entries):
            return entries[0].uuid == entries[1].uuid
        if not all(map(_is_replicated, entries)):
            return False
        first, second = (self._state(node, entries[0].name) for node in nodes)
        answer = are_replicas(first, second) if first and second else None
        if answer is None:
            raise MigrationError(
                f"Keeper does not tell whether the {nodes[1]} and the {nodes[0]} are replicas of "
                "it. Restore their Keeper sessions, or list replicas together: `hosts: [[a, b]]`."
            )
        return answer

    def _shard(self, group: Copies) -> Shard:
        listed, entry = group[0]
        members = tuple(dict.fromkeys(node for shard, _ in group for node in shard.replicas))
        usable: tuple[Node, ...] = ()
        if len(members) > 1 and _is_replicated(entry):
            usable = tuple(most_current(self._known_states(members, entry.name)))
        if not usable and len(group) == 1:
            return listed
        # With nothing to rank them by, the one that has just answered goes first.
        usable = usable or tuple(dict.fromkeys((listed.node, *members)))
        # Tables that share a Shard are listed in one statement.
        return self._shards.setdefault((usable, members), Shard(usable, members=members))

    def _known_states(self, nodes: Sequence[Node], name: TableName) -> dict[Node, ReplicaState]:
        states = {}
        for node in (node for node in nodes if node not in self._silent):
            try:
                if state := self._state(node, name):
                    states[node] = state
            except (AccessError, UnreachableError):
                self._silent.add(node)  # `cutover` reports either.
        return states

    def _state(self, node: Node, name: TableName) -> ReplicaState | None:
        known = self._states.setdefault(node, {})
        if name not in known:
            names = (self._names | {name}) - known.keys()
            known |= dict.fromkeys(names) | read_replica_states(node, names)
        return known[name]


def _is_replicated(entry: Entry) -> bool:
    return entry.engine.startswith("Replicated")
