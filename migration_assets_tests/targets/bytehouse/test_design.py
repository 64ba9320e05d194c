"""The DDL that is generated, and how it reads back."""

import pytest

from migration_assets.config.yaml_file import read_yaml
from migration_assets.migration import Migration
from migration_assets.model.errors import MigrationError
from migration_assets.model.table import TableName
from migration_assets.plan.planner import Planner


@pytest.fixture
def design(make_scenario, tenant):
    """Plans a table, creates it on the tenant, and checks that it reads back as planned."""

    def planned(definition, **options):
        scenario = make_scenario(target=tenant)
        scenario.on_source(f"CREATE TABLE $db.t {definition}")
        scenario.configure({"name": "$db.t", **options})
        migration, name = Migration(read_yaml(scenario.file)), TableName(scenario.db, "t")
        source = migration.source.describe([name]).tables[name]
        [plan] = Planner(migration).plan([source], None)
        migration.target.apply(plan)
        [again] = Planner(migration).plan([source], migration.target.describe([name])[name])
        assert again.statements == ()
        assert (again.fields, again.aligned) == (plan.fields, plan.aligned)
        assert (again.target.engine, again.target.ttl) == (plan.target.engine, plan.target.ttl)
        assert [(c.name, c.declared_type) for c in again.target.columns] == [
            (c.name, c.declared_type) for c in plan.target.columns
        ]
        return plan.statements[-1], " ".join(plan.notes)

    return planned


@pytest.mark.parametrize(
    ("order_by", "key"),
    [
        ("(i, s, d)", "(i, s, d)"),
        ("(u, n, f)", "(toString(tuple(u)), toString(tuple(n)), toString(tuple(f)))"),
        ("(intDiv(7, i), toFloat32(i), t)", "(intDiv(7, i), toString(tuple(toFloat32(i))), t)"),
        ("(i, s, d, u, n, t)", "hex(sipHash128(toString(tuple(i, s, d, u, n, toUInt32(t)))))"),
    ],
)
def test_a_unique_key_has_only_types_that_bytehouse_can_index(design, order_by, key):
    ddl, _ = design(
        "(i Int64, s LowCardinality(String), d Decimal(9, 2), u UUID, n Nullable(String), "
        f"f FixedString(2), t DateTime) ENGINE = ReplacingMergeTree ORDER BY {order_by} "
        "SETTINGS allow_nullable_key = 1"
    )
    assert f"\nUNIQUE KEY {key}\n" in ddl


@pytest.mark.parametrize(
    ("partition_by", "ttl", "expected"),
    [
        ("d", "d + INTERVAL 3 DAY", "d + toIntervalDay(3)"),
        (
            "(k, toStartOfMonth(d))",
            "d + INTERVAL 1 YEAR",
            "toStartOfMonth(d) + toIntervalMonth(1) + toIntervalYear(1)",
        ),
        ("toYYYYMM(d)", "d + INTERVAL 3 DAY", ""),
        ("d", "d + INTERVAL 3 DAY WHERE k = 1", ""),
    ],
)
def test_a_ttl_is_kept_only_where_the_partition_key_tells_it(design, partition_by, ttl, expected):
    ddl, notes = design(
        f"(k UInt8, d Date) ENGINE = MergeTree PARTITION BY {partition_by} ORDER BY k TTL {ttl}"
    )
    assert "".join(line[4:] for line in ddl.splitlines() if line.startswith("TTL ")) == expected
    assert ("No row expires here" in notes) == (not expected)


def test_what_bytehouse_lacks_is_left_out_and_listed(design):
    ddl, notes = design(
        "(`a b` UInt8 COMMENT 'it''s ENGINE = KV' CODEC(ZSTD(3)), at DateTime, ver UInt128, "
        "m Map(String, Tuple(UInt8, String)), sorted ALIAS mapSort(m), twice MATERIALIZED 2 * ver, "
        "raw String EPHEMERAL, size UInt64 DEFAULT length(raw), s String TTL at + INTERVAL 1 DAY, "
        "INDEX i s TYPE bloom_filter) ENGINE = ReplacingMergeTree(ver) ORDER BY `a b` "
        "SETTINGS min_bytes_for_wide_part = 1"
    )
    for kept in ("CODEC(ZSTD(3))", "String)) KV", "MATERIALIZED 2 * ver", "`size` UInt64,"):
        assert kept in ddl
    assert "ENGINE = CnchMergeTree()" in ddl
    listed = ("sorted ALIAS", "raw is left out", "size DEFAULT", "s never expires", "INDEX i")
    for words in (*listed, "min_bytes_for_wide_part", "cannot be UInt128", "zone is Asia/Shanghai"):
        assert words in notes


def test_a_sign_that_the_definition_uses_is_kept(design):
    ddl, _ = design(
        "(k UInt8, sign Int8, worth ALIAS k * sign) ENGINE = CollapsingMergeTree(sign) ORDER BY k"
    )
    assert "`sign` Int8" in ddl


def test_a_table_without_parts_becomes_an_ordinary_one(design):
    assert design("(k UInt8) ENGINE = Log")[0].endswith("CnchMergeTree()\nORDER BY tuple()")


@pytest.mark.parametrize(
    ("storage", "options", "remedy"),
    [
        ("MergeTree ORDER BY toBool(k)", {}, "Set `order_by`"),
        ("ReplacingMergeTree ORDER BY ()", {}, "`engine: MergeTree`"),
        ("MergeTree ORDER BY k", {"ttl": "d + INTERVAL 1 DAY"}, "expires whole partitions"),
    ],
)
def test_a_definition_that_cannot_be_carried_over_is_refused(design, storage, options, remedy):
    with pytest.raises(MigrationError, match=remedy):
        design(f"(k UInt8, d Date) ENGINE = {storage}", **options)
