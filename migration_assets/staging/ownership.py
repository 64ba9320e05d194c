"""Keeps a staging folder to one source, since exports go by the names of tables alone."""

import re

from migration_assets.config.settings import MigrationSettings
from migration_assets.model.commit_record import CommitRecord, Delivery
from migration_assets.model.errors import UsageError
from migration_assets.model.source_record import Names, SourceRecord, server_id
from migration_assets.staging.bucket import Bucket

_COMMIT_KEY = re.compile(r"(receipts/[^/]+/)(published|appended)/.+\.json")
_DATA_FOLDERS = {"exports/", "outgoing/", "receipts/", "kept/"}


class FolderOwner:
    """The folder's record, as it stands with the server that answers now."""

    def __init__(self, bucket: Bucket, settings: MigrationSettings, names: Names) -> None:
        """Raises if the folder holds another source's data."""
        self._bucket, self._key = bucket, _record_key(settings)
        self._stored = bucket.read(self._key, SourceRecord)
        known = self._stored or SourceRecord(others=_servers_in_commits(bucket, settings))
        servers = (*known.servers, *known.others)
        if servers and not SourceRecord(servers=servers).knows(names):
            if settings.accept_source == server_id(names):
                known = SourceRecord(servers=(*servers, names))
            elif _DATA_FOLDERS.isdisjoint(bucket.folders("")):
                known = SourceRecord()
            else:
                raise UsageError(
                    f"The staging folder {bucket.location.url()} holds the data of another "
                    f"source, {servers[-1][0]}. Give this migration a folder of its own in "
                    "staging.url. If this is that same source on a new server, add "
                    f"`accept_source: {server_id(names)}` to the file."
                )
        self.record = known.seen_by(names)

    def save(self) -> None:
        """Stores the record if it has changed. Called before anything is exported."""
        stored, record = self._stored, self.record
        if not stored or {*stored.servers, *stored.others} != {*record.servers, *record.others}:
            self._bucket.write(self._key, record)
            self._stored = record


def _record_key(settings: MigrationSettings) -> str:
    """An export, and the import that reads its files, rightly share a folder."""
    if not settings.imports:
        return "outgoing-source.json"
    return "staged-source.json" if settings.source.reads_staged_files else "source.json"


def _servers_in_commits(bucket: Bucket, settings: MigrationSettings) -> tuple[Names, ...]:
    """For a folder that has no record yet. Reads one commit record of each target table."""
    if not settings.imports or settings.source.reads_staged_files:
        return ()
    matches = (_COMMIT_KEY.fullmatch(file.key) for file in bucket.files("receipts/"))
    samples = {match[1]: match for match in matches if match}
    records = (
        bucket.read(match[0], CommitRecord)
        if match[2] == "published"
        else bucket.read(match[0], Delivery)
        for match in samples.values()
    )
    # An import of staged files names the folder that it read.
    found = (r.origins for r in records if r and not r.origins[0].startswith("s3://"))
    return tuple(dict.fromkeys(found))
