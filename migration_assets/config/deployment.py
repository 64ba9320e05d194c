"""A migration that several machines work on."""

from pydantic import ByteSize, Field

from migration_assets.config.values import Section


class DeploymentSettings(Section):
    name: str = Field(
        min_length=1,
        max_length=100,
        description="Stands for the file's path, which need not be the same on every machine.",
    )
    runs: int = Field(
        default=8, ge=1, le=256, description="The most runs that one look's work is split into."
    )
    min_run_size: ByteSize = Field(
        default=ByteSize(256 * 2**20),
        gt=0,
        description="Less work than this does not get a run of its own.",
    )
