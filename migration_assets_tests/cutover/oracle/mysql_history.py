"""The steps of a migration from MySQL, in either kind of sync."""

from datetime import timedelta

from migration_assets_tests.cutover.oracle.history import DAYS, History, Step

_FILTERS = {None: 6, "id % 3 != 0": 1, "amount < 45": 1.5, "id IN (SELECT id FROM $db.allowed)": 1}
_PARTITIONS = [
    {"column": "day", "every": "month"},
    {"column": "day", "every": "month"},
    {"column": "id", "width": 8},
    None,
]
_UNLOGGED = "SET sql_log_bin = 0"


class MySqlHistory(History):
    sync = "partitions"
    is_merge_tree = True

    def create_tables(self):
        rng = self.rng
        [self.where] = rng.choices(list(_FILTERS), _FILTERS.values())
        if self.sync == "partitions" and rng.random() < 0.2:
            self.file_ttl = "day + toIntervalDay(365)"
        self.label, self.has_spare = "label", True
        self._session = []
        self.on_source(
            "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, day date NOT NULL, "
            "amount int NOT NULL, a tinyint, b tinyint, note varchar(20), seen timestamp NULL, "
            "label varchar(20), size smallint, spare int, fee int NOT NULL DEFAULT 7, "
            "seen_on date AS (DATE(seen)) VIRTUAL, "
            f"twice bigint AS (amount * 2) {rng.choice(['STORED', 'VIRTUAL'])})",
            "CREATE TABLE pairs (a int, b int, PRIMARY KEY (a, b))",
            "CREATE TABLE allowed (id int PRIMARY KEY)",
        )
        self.fill_tables()
        self.on_source("UPDATE t SET label = CONCAT('l', id), size = id, spare = 1")
        options = {
            "where": self.where,
            "ttl": self.file_ttl,
            "partition_by": rng.choice(_PARTITIONS),
        }
        self.configure(
            {"name": "$db.*", "sync": self.sync},
            {"name": "$db.t", "sync": self.sync} | {k: v for k, v in options.items() if v},
        )

    def on_source(self, *statements):
        super().on_source(*self._session, *statements)

    @Step("write", 2)
    def update(self):
        change = self.rng.choice(["amount = amount + 7", "amount = -amount", "note = NULL"])
        self.on_source(f"UPDATE t SET {change} WHERE {self.some_rows()}")

    @Step("write")
    def move_rows_to_another_partition(self):
        self.on_source(f"UPDATE t SET day = '{self.rng.choice(DAYS)}' WHERE {self.some_rows()}")

    @Step("write", 0.7)
    def change_key(self):
        [new] = self.new_ids(1)
        self.on_source(f"UPDATE t SET id = {new} WHERE id = {self.rng.randrange(1, new)}")

    @Step("write")
    def swap_columns(self):
        self.on_source(f"UPDATE t SET a = a + b, b = a - b, a = a - b WHERE {self.some_rows()}")

    @Step("write")
    def swap_rows(self):
        self.on_source(f"UPDATE t SET {self.swap_between_rows()}")

    @Step("write", 1.5)
    def mirror(self):
        a, b = self.mirror_a_pair()
        self.on_source(f"UPDATE pairs SET a = {b}, b = {a} WHERE a = {a} AND b = {b}")

    @Step("write", 2)
    def delete(self):
        self.on_source(f"DELETE FROM t WHERE {self.rng.choice([self.some_rows()] * 5 + ['TRUE'])}")

    @Step("write")
    def replace_rows(self):
        keys = [(id_, self.rng.choice(DAYS)) for id_ in self.rng.sample(range(1, 14), 3)]
        self.on_source(f"REPLACE INTO t {self.values(keys)}")

    @Step("write", 0.5)
    def roll_back(self):
        self.on_source("BEGIN", f"DELETE FROM t WHERE {self.some_rows()}", "ROLLBACK")

    @Step("ddl", 2)
    def add_column(self):
        kind = self.rng.choice(["int", "int NOT NULL DEFAULT 4", "varchar(9) DEFAULT 'new'"])
        place = self.rng.choice(["", "", " AFTER b"])
        self.on_source(f"ALTER TABLE t ADD COLUMN {self.new_name('added')} {kind}{place}")

    @Step("ddl")
    def widen_column(self):
        self.on_source(
            "ALTER TABLE t MODIFY size bigint",
            f"UPDATE t SET size = 5000000000 WHERE {self.some_rows()}",
        )

    @Step("ddl")
    def rename_column(self):
        old, self.label = self.label, self.new_name("label")
        self.on_source(f"ALTER TABLE t RENAME COLUMN {old} TO {self.label}")

    @Step("ddl")
    def change_default(self):
        self.on_source(f"ALTER TABLE t ALTER COLUMN fee SET DEFAULT {self.rng.randrange(8, 99)}")

    @Step("ddl")
    def change_comment(self):
        subject = self.rng.choice(["COMMENT", "MODIFY a tinyint COMMENT"])
        self.on_source(f"ALTER TABLE t {subject} '{self.new_name('comment ')}'")

    @Step("ddl", 0.5)
    def add_index(self):
        self.on_source(f"CREATE INDEX {self.new_name('index')} ON t ({self.rng.choice('ab')}, day)")

    @Step("ddl", 0.7)
    def swap_in_a_copy(self):
        """As an online schema change does, and as a restored dump does, with other values."""
        columns = f"id, day, a, b, note, seen, {self.label}, size"
        self.on_source(
            "CREATE TABLE fresh LIKE t",
            f"INSERT INTO fresh ({columns}, amount) SELECT {columns}, amount + 1 FROM t",
            "RENAME TABLE t TO stale, fresh TO t",
            "DROP TABLE stale",
        )

    @Step("unlogged", 5)
    def unlogged_write(self):
        self._without_binlog(lambda: self.take_steps(1, write=1))

    @Step("unlogged", 1.5)
    def unlogged_insert_into_new_partition(self):
        self.new_ids(16)
        rows = self.new_rows(DAYS[1] - timedelta(self.rng.choice([62, 124])))
        self.on_source(_UNLOGGED, f"INSERT INTO t {rows}")

    @Step("unlogged", 1.5)
    def unlogged_ddl(self):
        steps = [self.swap_in_a_copy, self.add_column, self.widen_column, self.change_default]
        self._without_binlog(self.rng.choice(steps))

    def _without_binlog(self, step):
        self._session = [_UNLOGGED]
        step()
        self._session = []

    @Step("restart")
    def rotate_binlog(self):
        self.on_source("FLUSH BINARY LOGS")

    @Step("obstacle", needs="has_spare")
    def drop_column(self):
        self.reasons_to_refuse.append("a column was dropped on the source")
        self.has_spare = False
        self.on_source("ALTER TABLE t DROP COLUMN spare")

    @Step("obstacle")
    def drop_table(self):
        self.reasons_to_refuse.append("a loaded table is gone")
        name = self.new_name("dropped")
        self.on_source(f"CREATE TABLE {name} (n int PRIMARY KEY) SELECT 1 AS n")
        self.command("run")
        self.on_source(f"DROP TABLE {name}")


class MySqlRowsHistory(MySqlHistory):
    sync = "rows"
