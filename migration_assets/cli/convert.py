"""The `convert` command."""

from collections.abc import Sequence
from pathlib import Path

import click
import yaml

from migration_assets.config.ini.documents import read_document, settings_of

# Where each secret is in the document, the variable that replaces it, and its INI key.
_SECRETS = (
    (("source", "password"), "SOURCE_PASSWORD", "clickhouse_password"),
    (("staging", "access_key"), "S3_ACCESS_KEY", "s3_access_key"),
    (("staging", "secret_key"), "S3_SECRET_KEY", "s3_secret_key"),
    (("target", "password"), "TARGET_PASSWORD", "bytehouse_password"),
    (("target", "staging", "access_key"), "TARGET_S3_ACCESS_KEY", "the import's s3_access_key"),
    (("target", "staging", "secret_key"), "TARGET_S3_SECRET_KEY", "the import's s3_secret_key"),
)


def print_yaml(files: Sequence[Path]) -> int:
    document = read_document(files)
    settings_of(document, files)
    variables = []
    for (*sections, key), variable, origin in _SECRETS:
        section = document
        for name in sections:
            section = section.get(name, {})
        if key in section:
            section[key] = f"{{{{ env.{variable} }}}}"
            variables.append(f"  {variable}, from {origin}")
    click.echo(yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100), nl=False)
    if variables:
        lead = "No secret was printed. Set these environment variables:"
        click.echo("\n".join([lead, *variables]), err=True)
    return 0
