"""Each target table's definition record: receipts/definitions/IDENTITY.json."""

import hashlib
from collections.abc import Sequence

from pydantic import TypeAdapter

from migration_assets.model.definitions import DefinitionRecord
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.receipts import Receipts

# One folder for all tables, so that one listing shows which records are up to date.
_FOLDER = "receipts/definitions/"
_JSON = TypeAdapter(DefinitionRecord)


class DefinitionRecords:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def read(self, table: Table) -> DefinitionRecord | None:
        return self._bucket.read(self._key(table), DefinitionRecord)

    def write(self, table: Table, record: DefinitionRecord) -> None:
        self._bucket.put(self._key(table), _JSON.dump_json(record))

    def outdated(self, plans: Sequence[TablePlan]) -> list[TablePlan]:
        """Those of the plans whose record is not the stored one."""
        keys = [self._key(plan.target) for plan in plans]
        listed = self._bucket.files(keys[0] if len(keys) == 1 else _FOLDER) if keys else []
        etags = {file.key: file.etag for file in listed}

        def is_stored(plan: TablePlan, key: str) -> bool:
            record = plan.definition.record
            md5 = hashlib.md5(_JSON.dump_json(record), usedforsecurity=False).hexdigest()
            # The ETag is not an MD5 in every store, so a mismatch proves nothing.
            return key in etags and (etags[key] == md5 or self.read(plan.target) == record)

        return [plan for plan, key in zip(plans, keys, strict=True) if not is_stored(plan, key)]

    def _key(self, table: Table) -> str:
        identity = Receipts(self._bucket, table).root.split("/")[-2]
        return f"{_FOLDER}{identity}.json"
