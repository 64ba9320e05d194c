"""Stores each cutover's seal under seals/, where it outlives Dagster's state and `clean`."""

from migration_assets.model.cutover import Seal
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.keys import segment

_ROOT = "seals/"


def read_seals(bucket: Bucket) -> list[Seal]:
    """Returns every stored seal."""
    keys = [file.key for file in bucket.files(_ROOT) if file.key.endswith(".seal.json")]
    return [seal for key in keys if (seal := bucket.read(key, Seal))]


def write_seal(bucket: Bucket, seal: Seal) -> None:
    """Stores a seal."""
    bucket.write(_key(seal), seal)


def remove_seal(bucket: Bucket, seal: Seal) -> None:
    """Deletes a stored seal."""
    bucket.delete([_key(seal)])


def _key(seal: Seal) -> str:
    return f"{_ROOT}{segment(seal.id)}.seal.json"
