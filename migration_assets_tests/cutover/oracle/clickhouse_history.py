"""The steps of a migration from ClickHouse."""

from migration_assets_tests.cutover.oracle.history import DAYS, UNLUCKY, History, Step

_ENGINES = {
    "MergeTree": 6,
    "ReplacingMergeTree": 2,
    "SummingMergeTree(amount)": 2,
    "Log": 1,
}
_PATCHABLE = ("MergeTree", "ReplacingMergeTree")
_FILTERS = {None: 6, "id % 3 != 0": 1, "amount < 45": 1, "id IN $db.allowed": 2}
# Without these, a table that has a projection refuses merges of rows and lightweight deletes.
_SETTINGS = (
    "deduplicate_merge_projection_mode = 'rebuild', "
    "lightweight_mutation_projection_mode = 'rebuild'"
)
_LIGHTWEIGHT_UPDATES = ", enable_block_number_column = 1, enable_block_offset_column = 1"


class ClickHouseHistory(History):
    def create_tables(self):
        rng = self.rng
        [engine] = rng.choices(list(_ENGINES), _ENGINES.values())
        [self.where] = rng.choices(list(_FILTERS), _FILTERS.values())
        self.is_merge_tree = engine != "Log"
        self.is_partitioned = self.is_merge_tree and rng.random() < 0.85
        self.has_lightweight_updates = rng.random() < 0.4 and engine in _PATCHABLE
        self.has_ttl = self.is_merge_tree and rng.random() < 0.3
        self.has_spare = self.is_merge_tree
        self.has_column_ttl = self.has_constraint = False
        self.computed = {"fee": "DEFAULT", "twice": "MATERIALIZED", "gross": "ALIAS"}
        self.extras = {"INDEX": [], "PROJECTION": []}
        self.label = "label"
        if self.is_merge_tree:
            engine += " PARTITION BY toYYYYMM(day)" * self.is_partitioned + " ORDER BY (id, day)"
            engine += f" TTL day + INTERVAL {rng.choice([30, 365])} DAY" * self.has_ttl
            engine += f" SETTINGS {_SETTINGS}" + _LIGHTWEIGHT_UPDATES * self.has_lightweight_updates
        self.on_source(
            "CREATE TABLE $db.t (id UInt32, day Date, amount Int32, a UInt8, b UInt8, "
            "note Nullable(String), seen DateTime('UTC'), label String DEFAULT toString(id), "
            "memo String DEFAULT 'memo', size UInt16 DEFAULT id, spare UInt8 DEFAULT 1, "
            "fee Int64 DEFAULT id + 1, twice Int64 MATERIALIZED id * 2, "
            f"gross Int64 ALIAS amount + 19) ENGINE = {engine}",
            "CREATE TABLE $db.pairs (a UInt8, b UInt8) ENGINE = MergeTree ORDER BY tuple()",
            "CREATE TABLE $db.allowed (id UInt32) ENGINE = MergeTree ORDER BY id",
        )
        self.fill_tables()
        self.configure("$db.*", *[{"name": "$db.t", "where": self.where}] * bool(self.where))

    def prepare_cutover(self):
        """A partition that has left the source stays on the target until `prune`."""
        if not self.is_merge_tree:
            return
        sql = "SELECT DISTINCT _partition_id FROM $db.t"
        if set(self.scenario.target_rows(sql)) - set(self.scenario.source_rows(sql)):
            if self.rng.random() >= 0.85:
                self.reasons_to_refuse.append("a partition has left the source, with no prune")
            elif "`run` first" in self.command("prune").text:
                self.command("run")
                self.command("prune")

    def alter(self, change, table="t"):
        self.on_source(f"ALTER TABLE $db.{table} {change} SETTINGS mutations_sync = 2")

    def _keys(self, condition):
        return self.scenario.source_rows(
            f"SELECT id, day FROM $db.t WHERE {condition} ORDER BY ALL"
        )

    def _refill(self, keys):
        if keys:
            self.on_source(f"INSERT INTO $db.t {self.values(keys)}")

    @Step("write", 1.5)
    def insert_existing_keys(self):
        self._refill(self._keys(self.some_rows()))

    @Step("write", 2, needs="is_merge_tree")
    def update(self):
        change = self.rng.choice(["amount = amount + 7", "amount = -amount", "note = NULL"])
        self.alter(f"UPDATE {change} WHERE {self.some_rows()}")

    @Step("write", needs="is_merge_tree")
    def swap_columns(self):
        self.alter(f"UPDATE a = b, b = a WHERE {self.some_rows()}")

    @Step("write", needs="is_merge_tree")
    def swap_rows(self):
        self.alter(f"UPDATE {self.swap_between_rows()}")

    @Step("write")
    def mirror(self):
        a, b = self.mirror_a_pair()
        self.alter(f"UPDATE a = b, b = a WHERE a = {a} AND b = {b}", "pairs")

    @Step("write", needs="is_merge_tree")
    def delete(self):
        self.alter(f"DELETE WHERE {self.some_rows()}")

    @Step("write", 1.5, needs="is_merge_tree")
    def lightweight_delete(self):
        self.on_source(f"DELETE FROM $db.t WHERE {self.some_rows()}")

    @Step("write", 4, needs="has_lightweight_updates")
    def lightweight_update(self):
        self.on_source(f"UPDATE $db.t SET amount = amount + 3 WHERE {self.some_rows()}")

    @Step("write", 1.5, needs="is_partitioned")
    def drop_partition(self):
        self.alter(f"DROP PARTITION {self.rng.choice(DAYS):%Y%m}")

    @Step("write", 1.5, needs="is_partitioned")
    def replace_partition(self):
        day = self.rng.choice(DAYS)
        self.on_source("CREATE TABLE $db.fresh AS $db.t")
        self.on_source(f"INSERT INTO $db.fresh {self.new_rows(day)}")
        self.alter(f"REPLACE PARTITION {day:%Y%m} FROM $db.fresh")
        self.on_source("DROP TABLE $db.fresh SYNC")

    @Step("write", 1.5, needs="is_merge_tree")
    def merge(self):
        self.on_source("OPTIMIZE TABLE $db.t FINAL")

    @Step("ddl", 2, needs="is_merge_tree")
    def add_column(self):
        name = self.new_name("added")
        kind = self.rng.choice([None, "DEFAULT", "DEFAULT", "MATERIALIZED", "ALIAS"])
        if kind:
            self.computed[name] = kind
        expression = f" {kind} id + {self.rng.randrange(100)}" if kind else ""
        self.alter(f"ADD COLUMN {name} Int64{expression}{self.rng.choice(['', '', ' AFTER b'])}")

    @Step("ddl", needs="is_merge_tree")
    def widen_column(self):
        self.alter("MODIFY COLUMN size UInt64")

    @Step("ddl", needs="is_merge_tree")
    def rename_column(self):
        old, self.label = self.label, self.new_name("label")
        self.alter(f"RENAME COLUMN {old} TO {self.label}")

    @Step("ddl", 3, needs="is_merge_tree")
    def change_expression(self):
        # Half of the time it is the newest column, which older parts compute as they are read.
        name = self.rng.choice([self.rng.choice(list(self.computed)), list(self.computed)[-1]])
        expression = f"{self.computed[name]} id + {self.rng.randrange(100, 200)}"
        self.alter(f"MODIFY COLUMN {name} Int64 {expression}")

    @Step("ddl", 2, needs="is_merge_tree")
    def change_ttl(self):
        self.has_ttl = not self.has_ttl or self.rng.random() < 0.6
        days = self.rng.choice([30, 365, 3650])
        self.alter(f"MODIFY TTL day + INTERVAL {days} DAY" if self.has_ttl else "REMOVE TTL")
        if self.rng.random() < 0.6:
            self.on_source(f"INSERT INTO $db.t {self.new_rows(DAYS[1])}")

    @Step("ddl", needs="is_merge_tree")
    def change_column_ttl(self):
        self.has_column_ttl = not self.has_column_ttl
        ttl = f"String TTL day + INTERVAL {self.rng.choice([30, 365])} DAY"
        self.alter(f"MODIFY COLUMN memo {ttl if self.has_column_ttl else 'REMOVE TTL'}")
        self.on_source(f"INSERT INTO $db.t (id, day, memo) VALUES (800, '{DAYS[1]}', 'kept')")

    @Step("ddl", needs="is_merge_tree")
    def change_time_zone(self):
        zone = self.rng.choice(["Asia/Tokyo", "America/Lima"])
        self.alter(f"MODIFY COLUMN seen DateTime('{zone}')")

    @Step("ddl", 2, needs="is_merge_tree")
    def add_or_drop_index_or_projection(self):
        kind, body = self.rng.choice(
            [
                ("INDEX", "a TYPE set(10) GRANULARITY 1"),
                ("PROJECTION", "(SELECT a, count() GROUP BY a)"),
            ]
        )
        if self.extras[kind] and self.rng.random() < 0.5:
            self.alter(f"DROP {kind} {self.extras[kind].pop()}")
        else:
            self.extras[kind].append(self.new_name(kind.lower()))
            self.alter(f"ADD {kind} {self.extras[kind][-1]} {body}")

    @Step("ddl", needs="is_merge_tree")
    def add_or_drop_constraint(self):
        self.has_constraint = not self.has_constraint
        added = f"ADD CONSTRAINT lucky CHECK amount != {UNLUCKY}"
        self.alter(added if self.has_constraint else "DROP CONSTRAINT lucky")

    @Step("ddl", needs="is_merge_tree")
    def change_codec(self):
        self.alter(f"MODIFY COLUMN {self.rng.choice('ab')} CODEC(ZSTD({self.rng.randint(1, 5)}))")

    @Step("ddl")
    def change_comment(self):
        subject = self.rng.choice(["MODIFY COMMENT", "COMMENT COLUMN a", "COMMENT COLUMN b"])
        self.alter(f"{subject} '{self.new_name('comment ')}'")

    @Step("unlogged", 2, needs="is_partitioned")
    def drop_reattach_and_refill(self):
        """Attaching resets the block counter, so the new part can get the old one's name."""
        day = self.rng.choice([*DAYS, DAYS[-1], DAYS[-1]])
        keys = self._keys(f"day = '{day}'")
        self.alter(f"DROP PARTITION {day:%Y%m}")
        self.reattach_on_source()
        self._refill(keys)

    @Step("unlogged")
    def truncate_reattach_and_refill(self):
        keys = [self._keys(f"day = '{day}'") for day in DAYS]
        self.on_source("TRUNCATE TABLE $db.t")
        self.reattach_on_source()
        for of_one_day in keys:
            self._refill(of_one_day)

    @Step("restart")
    def reattach_on_source(self):
        self.on_source("DETACH TABLE $db.t SYNC", "ATTACH TABLE $db.t")

    @Step("write", 0.5)
    def insert_through_buffer(self):
        self.on_source(f"OPTIMIZE TABLE $db.{self._fill_a_buffer()}")

    @Step("obstacle", 2)
    def leave_rows_in_buffer(self):
        self.reasons_to_refuse.append("rows wait in a Buffer table")
        self._fill_a_buffer()

    def _fill_a_buffer(self):
        name = self.new_name("buffer")
        never = ", ".join(["1000000"] * 6)
        self.on_source(
            f"CREATE TABLE $db.{name} (id UInt32, day Date, amount Int32) "
            f"ENGINE = Buffer($db, t, 1, {never})",
            f"INSERT INTO $db.{name} VALUES ({self.new_ids(1)[0]}, '{DAYS[-1]}', 20)",
        )
        return name

    @Step("obstacle", 2)
    def detach_table(self):
        self.reasons_to_refuse.append("a loaded table is detached")
        name = self.new_name("detached")
        self.on_source(f"CREATE TABLE $db.{name} ENGINE = MergeTree ORDER BY n AS SELECT 1 AS n")
        self.command("run")
        self.on_source(f"DETACH TABLE $db.{name} SYNC")

    @Step("obstacle", needs="has_spare")
    def drop_column(self):
        self.reasons_to_refuse.append("a column was dropped on the source")
        self.has_spare = False
        self.alter("DROP COLUMN spare")
