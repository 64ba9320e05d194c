"""A made-up shop and its logs: small, repeatable, and varied in keys, engines and types."""

from migration_assets.sandbox.clickhouse import ClickHouseServer

_STATEMENTS = (
    "CREATE DATABASE shop",
    "CREATE DATABASE logs",
    """
    CREATE TABLE shop.products (
        product_id UInt32,
        name String,
        category LowCardinality(String),
        price Decimal(10, 2),
        tags Array(String),
        discontinued_on Nullable(Date)
    )
    ENGINE = MergeTree ORDER BY product_id COMMENT 'The catalogue'
    """,
    """
    INSERT INTO shop.products
    WITH cityHash64(number, 'product') AS dice
    SELECT
        number + 1,
        concat(
            ['Oak', 'Linen', 'Copper', 'Wool', 'Stone'][1 + dice % 5], ' ',
            ['lamp', 'bowl', 'stool', 'planter'][1 + number % 4], ' no. ', number + 1
        ),
        ['Lighting', 'Kitchen', 'Furniture', 'Garden'][1 + number % 4],
        toDecimal64(499 + dice % 20000, 2) / 100,
        arraySlice(['handmade', 'recycled', 'sale'], 1, dice % 4),
        if(dice % 11 = 0, toDate('2025-07-01') + dice % 90, NULL)
    FROM numbers(2000)
    """,
    """
    CREATE TABLE shop.customers (
        customer_id UInt32,
        name String,
        email Nullable(String),
        country LowCardinality(String),
        tier Enum8('standard' = 1, 'gold' = 2),
        updated_at DateTime('UTC')
    )
    ENGINE = ReplacingMergeTree(updated_at) ORDER BY customer_id
    COMMENT 'The latest row of each customer counts'
    """,
    """
    INSERT INTO shop.customers
    WITH cityHash64(number, 'customer') AS dice
    SELECT
        number + 1,
        concat(
            ['Aroha', 'Jürgen', 'João', 'Yuki', 'Maya', 'Wanjiru', 'Zoë'][1 + dice % 7], ' ',
            ['Ngata', 'Müller', 'Silva', 'Sato', 'O''Brien'][1 + dice % 5]
        ),
        if(dice % 9 = 0, NULL, concat('customer', number + 1, '@example.com')),
        ['NZ', 'DE', 'BR', 'JP', 'US', 'KE'][1 + dice % 6],
        'standard',
        toDateTime('2024-01-01', 'UTC') + dice % (365 * 86400)
    FROM numbers(20000)
    """,
    """
    INSERT INTO shop.customers
    SELECT * REPLACE ('gold' AS tier, updated_at + INTERVAL 90 DAY AS updated_at)
    FROM shop.customers WHERE customer_id % 10 = 0
    """,
    """
    CREATE TABLE shop.orders (
        order_id UInt64 CODEC(Delta, ZSTD(1)),
        ordered_at DateTime('UTC'),
        customer_id UInt32,
        product_id UInt32,
        quantity UInt8,
        unit_price Decimal(10, 2),
        total Decimal(18, 2) MATERIALIZED quantity * unit_price,
        status Enum8('paid' = 1, 'shipped' = 2, 'delivered' = 3, 'returned' = 4),
        coupon Nullable(String),
        INDEX by_customer customer_id TYPE bloom_filter GRANULARITY 4
    )
    ENGINE = MergeTree PARTITION BY toYYYYMM(ordered_at) ORDER BY (ordered_at, order_id)
    COMMENT 'One row an order'
    """,
    """
    INSERT INTO shop.orders
    WITH cityHash64(number, 'order') AS dice
    SELECT
        number + 1,
        toDateTime('2025-01-01', 'UTC') + number * 52,
        1 + intHash32(dice) % 20000,
        1 + dice % 2000 AS product_id,
        1 + dice % 3,
        toDecimal64(499 + cityHash64(toUInt64(product_id - 1), 'product') % 20000, 2) / 100,
        multiIf(number > 299000, 'paid', number > 295000, 'shipped', dice % 29 = 0, 'returned',
                'delivered'),
        if(dice % 7 = 0, 'WELCOME10', NULL)
    FROM numbers(300000)
    """,
    """
    CREATE TABLE logs.page_views (
        viewed_at DateTime64(3, 'UTC'),
        region LowCardinality(String),
        session_id UUID,
        customer_id Nullable(UInt32),
        address IPv4,
        path String,
        http_status UInt16,
        seconds Float32,
        labels Map(String, String)
    )
    ENGINE = MergeTree PARTITION BY (region, toYYYYMM(viewed_at)) ORDER BY viewed_at
    COMMENT 'Requests to the storefront'
    """,
    """
    INSERT INTO logs.page_views
    WITH cityHash64(number, 'view') AS dice, cityHash64(intDiv(number, 8), 'visit') AS visit
    SELECT
        toDateTime64('2025-04-01', 3, 'UTC') + toIntervalMillisecond(number * 19_650),
        ['eu-west', 'ap-south'][1 + visit % 2],
        reinterpretAsUUID(sipHash128(visit)),
        if(visit % 3 = 0, NULL, 1 + visit % 20000),
        toIPv4(concat('203.0.113.', visit % 256)),
        if(dice % 5 = 0, '/basket', concat('/products/', 1 + dice % 2000)),
        multiIf(dice % 199 = 0, 500, dice % 41 = 0, 404, 200),
        (5 + dice % 400) / 1000,
        map('device', ['phone', 'laptop', 'tablet'][1 + visit % 3], 'theme',
            ['light', 'dark'][1 + intHash32(visit) % 2])
    FROM numbers(400000)
    """,
)

ACTIVITY = """
INSERT INTO shop.orders
    (order_id, ordered_at, customer_id, product_id, quantity, unit_price, status)
SELECT
    (SELECT max(order_id) FROM shop.orders) + rowNumberInAllBlocks() + 1,
    now(), 1 + rand() % 20000, product_id, 1, price, 'paid'
FROM (SELECT product_id, price FROM shop.products ORDER BY rand() LIMIT 25)
"""


def load_sample_data(server: ClickHouseServer) -> list[str]:
    """Creates and fills the tables, and returns patterns that match them all."""
    for statement in _STATEMENTS:
        server.execute(statement)
    # A merge in the middle of the demo would look like a change in the source.
    server.execute("OPTIMIZE TABLE shop.customers FINAL")
    return ["shop.*", "logs.*"]
