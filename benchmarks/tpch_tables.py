"""The eight TPC-H tables, in the types that a ClickHouse user would choose."""

TABLES = {
    "region": "(r_regionkey UInt8, r_name String, r_comment String) ORDER BY r_regionkey",
    "nation": """(
        n_nationkey UInt8, n_name String, n_regionkey UInt8, n_comment String
    ) ORDER BY n_nationkey""",
    "supplier": """(
        s_suppkey UInt32, s_name String, s_address String, s_nationkey UInt8, s_phone String,
        s_acctbal Decimal(15, 2), s_comment String
    ) ORDER BY s_suppkey""",
    "customer": """(
        c_custkey UInt32, c_name String, c_address String, c_nationkey UInt8, c_phone String,
        c_acctbal Decimal(15, 2), c_mktsegment LowCardinality(String), c_comment String
    ) ORDER BY c_custkey""",
    "part": """(
        p_partkey UInt32, p_name String, p_mfgr LowCardinality(String),
        p_brand LowCardinality(String), p_type LowCardinality(String), p_size UInt8,
        p_container LowCardinality(String), p_retailprice Decimal(15, 2), p_comment String
    ) ORDER BY p_partkey""",
    "partsupp": """(
        ps_partkey UInt32, ps_suppkey UInt32, ps_availqty UInt32, ps_supplycost Decimal(15, 2),
        ps_comment String
    ) ORDER BY (ps_partkey, ps_suppkey)""",
    "orders": """(
        o_orderkey UInt64, o_custkey UInt32, o_orderstatus LowCardinality(String),
        o_totalprice Decimal(15, 2), o_orderdate Date, o_orderpriority LowCardinality(String),
        o_clerk String, o_shippriority Int32, o_comment String
    ) PARTITION BY toYear(o_orderdate) ORDER BY o_orderkey""",
    "lineitem": """(
        l_orderkey UInt64, l_partkey UInt32, l_suppkey UInt32, l_linenumber UInt8,
        l_quantity Decimal(15, 2), l_extendedprice Decimal(15, 2), l_discount Decimal(15, 2),
        l_tax Decimal(15, 2), l_returnflag LowCardinality(String),
        l_linestatus LowCardinality(String), l_shipdate Date, l_commitdate Date,
        l_receiptdate Date, l_shipinstruct LowCardinality(String),
        l_shipmode LowCardinality(String), l_comment String
    ) PARTITION BY toYear(l_shipdate) ORDER BY (l_orderkey, l_linenumber)""",
}
