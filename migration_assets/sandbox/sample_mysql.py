"""The made-up shop's web application, in MariaDB."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from migration_assets.sandbox.mariadb import MariaDbServer

_STATEMENTS = (
    "CREATE DATABASE web",
    "USE web",
    """
    CREATE TABLE reviews (
        review_id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY,
        product_id INT UNSIGNED NOT NULL,
        stars TINYINT UNSIGNED NOT NULL,
        body TEXT,
        written_at DATETIME NOT NULL,
        KEY (written_at)
    ) COMMENT 'What customers say'
    """,
    """
    INSERT INTO reviews
    SELECT
        seq, 1 + CRC32(seq) % 2000, 1 + CRC32(seq) % 5,
        ELT(CRC32(seq) % 4, 'Solid and well made.', 'Smaller than it looks.', 'Très beau 👍'),
        '2025-01-01' + INTERVAL seq * 200 SECOND
    FROM seq_1_to_50000
    """,
    """
    CREATE TABLE baskets (
        basket_id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY,
        customer_id INT UNSIGNED NOT NULL,
        state ENUM('open', 'paid', 'abandoned') NOT NULL,
        total DECIMAL(10, 2) NOT NULL,
        updated_at TIMESTAMP(3) NOT NULL DEFAULT NOW(3) ON UPDATE NOW(3)
    ) COMMENT 'Changes all the time'
    """,
    """
    INSERT INTO baskets
    SELECT
        seq, 1 + CRC32(seq) % 20000, 1 + CRC32(seq) % 3, CRC32(seq) % 30000 / 100,
        '2025-06-01' + INTERVAL seq MINUTE
    FROM seq_1_to_20000
    """,
)

ACTIVITY = (
    "USE web",
    "INSERT INTO reviews SELECT NULL, 1 + RAND() * 1999, 5, 'Just arrived.', NOW() FROM seq_1_to_5",
    "INSERT INTO baskets SELECT NULL, 1 + RAND() * 19999, 'open', 19.90, NOW(3) FROM seq_1_to_10",
    "UPDATE baskets SET state = 'paid' WHERE state = 'open' ORDER BY basket_id LIMIT 5",
    "DELETE FROM baskets WHERE state = 'abandoned' ORDER BY basket_id LIMIT 3",
)


def load_sample_data(server: "MariaDbServer") -> list[object]:
    """Creates and fills the tables, and returns their entries for `tables`."""
    server.execute(*_STATEMENTS)
    return [
        {"name": "web.reviews", "partition_by": {"column": "written_at", "every": "month"}},
        {"name": "web.baskets", "sync": "rows"},
    ]
