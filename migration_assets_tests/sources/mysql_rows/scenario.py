import dagster as dg

from migration_assets_tests.sources.mysql.scenario import MySqlScenario, numbers


class RowScenario(MySqlScenario):
    def sync(self, *entries, **options):
        """Configures `sync: rows` for every table, and then these entries."""
        tables = [{"name": "$db.*", **options}, *entries]
        self.configure(*({"sync": "rows", **entry} for entry in tables))

    def create(self, rows=30, **options):
        """Table t, in partitions of ten ids, loaded."""
        self.on_source(
            "CREATE TABLE t (id int PRIMARY KEY, v int, s varchar(20))",
            f"INSERT t SELECT n, 0, CONCAT('s', n) FROM {numbers(rows)}",
        )
        self.configure(self.entry(**options))
        self.run()

    def entry(self, **options):
        by_id = {"column": "id", "width": 10}
        return {"name": "$db.t", "sync": "rows", "partition_by": by_id, **options}

    def apply(self, *statements):
        """Returns the rows moved, having made sure that no partition was reloaded for them."""
        self.on_source(*statements)
        before = self.staged("exports/")
        result = self.run()
        assert self.staged("exports/") == before, result.text
        return result.total("rows")

    def live(self, columns="*", table="t"):
        return self.target_rows(f"SELECT {columns} FROM $db.{table}_live ORDER BY ALL")

    def assert_live(self, table="t", columns="*", where="TRUE"):
        sql = f"SELECT {columns} FROM"
        self.assert_same(f"{sql} {table} WHERE {where}", f"{sql} $db.{table}_live")

    def tables(self):
        return {name for (name,) in self.target_rows("SHOW TABLES FROM $db")}

    def last_import(self, table="t"):
        with self.instance() as instance:
            event = instance.get_latest_materialization_event(
                dg.AssetKey(["import", self.db, table])
            )
        return {name: entry.value for name, entry in event.asset_materialization.metadata.items()}
