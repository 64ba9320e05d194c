"""Reads receipts of any kind by their keys, for folders whose target table is not known."""

import re
from collections.abc import Sequence

from migration_assets.model.receipt import Delivery, Feed, Intent, Receipt
from migration_assets.staging.bucket import Bucket

RECEIPT_KEY = re.compile(r"(?P<root>receipts/[^/]+/)(?P<kind>published|intents|append\w+)/.+\.json")


def read_feeds(bucket: Bucket, match: re.Match[str]) -> Sequence[Feed]:
    """Returns the source partitions that a record names. `match` is its key's."""
    key, kind = match[0], match["kind"]
    if kind == "published":
        receipt = bucket.read(key, Receipt)
        return receipt.feeds if receipt else ()
    if kind == "intents":
        intent = bucket.read(key, Intent)
        return [feed for draft in intent.receipts for feed in draft.feeds] if intent else ()
    delivery = bucket.read(key, Delivery)
    return [delivery.feed] if delivery else ()
