"""The state of a Replicated table's replicas, and which of them are fit to read from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.system_tables import among
from migration_assets.model.table import TableName

# Under constant inserts, healthy replicas trail each other by about this much.
_FAILOVER_SECONDS = 5

_STATES = """
SELECT database, table, zookeeper_path, replica_name,
    mapKeys(replica_is_active), mapValues(replica_is_active),
    is_readonly OR is_session_expired OR zookeeper_exception != '',
    greatest(queue_size - merges_in_queue, 0), inserts_in_queue,
    if(log_max_index > 0, greatest(log_max_index + 1 - log_pointer, 0), 0),
    if(toUInt32(last_queue_update) = 0, least(absolute_delay, uptime()), absolute_delay)
FROM system.replicas
"""


@dataclass(frozen=True, kw_only=True)
class ReplicaState:
    """One server's row of system.replicas."""

    path: str
    name: str
    # Whether each replica that Keeper lists is active. Empty if Keeper could not be asked.
    members: Mapping[str, bool]
    has_session: bool = True
    # Entries of the replication log that it has yet to apply, other than merges.
    pending: int = 0
    lag_seconds: int = 0


def read_replica_states(node: Node, names: Collection[TableName]) -> dict[TableName, ReplicaState]:
    """Returns the state of those tables that are Replicated. Needs SELECT ON system.replicas."""
    states = {}
    for row in node.rows(f"{_STATES} WHERE {among(names, 'table')}") if names else ():
        database, table, path, name, members, active, is_cut_off, *numbers = row
        # One that has never read the log gives its delay since 1970, so the query caps that.
        queued, inserts, unread, delay = map(int, numbers)
        # The server's own delay leaves out all but inserts.
        is_behind = is_cut_off or queued > inserts or unread
        states[TableName(database, table)] = ReplicaState(
            path=path,
            name=name,
            members=dict(zip(members, map(bool, active), strict=True)),
            has_session=not is_cut_off,
            pending=queued + unread,
            lag_seconds=max(delay, 1) if is_behind else delay,
        )
    return states


def most_current(states: Mapping[Node, ReplicaState]) -> list[Node]:
    """Returns the replica to read from, then those that are current enough to fail over to."""
    lags = {node: state.lag_seconds for node, state in states.items() if state.has_session}
    if lags:
        ranked = sorted(lags, key=lags.__getitem__)
        return [node for node in ranked if lags[node] <= lags[ranked[0]] + _FAILOVER_SECONDS]
    # None is known to be current. One that still reaches Keeper is the likeliest to be.
    return sorted(states, key=lambda node: not states[node].members)[:1]


def are_replicas(one: ReplicaState, other: ReplicaState) -> bool | None:
    """Returns whether two servers hold one table's rows, or None if that cannot be told.

    Shards that each have a Keeper of their own may share a path, and even a replica's name.
    """
    if one.path != other.path:
        return False
    if one.name == other.name:
        # One Keeper lets only one server be active under a name.
        return False if one.has_session and other.has_session else None
    if one.name in other.members or other.name in one.members or not (one.members or other.members):
        return True
    return False if one.name in one.members and other.name in other.members else None
