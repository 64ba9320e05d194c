"""The `convert` command."""

from collections.abc import Sequence
from pathlib import Path

import click
import yaml

from migration_assets.config.dts import is_db_list, read_db_list
from migration_assets.config.ini_file import read_document, settings_of

# Where each secret is in the document, the variable that replaces it, and its INI key.
_SECRETS = (
    (("source", "password"), "SOURCE_PASSWORD", "clickhouse_password"),
    (("staging", "access_key"), "S3_ACCESS_KEY", "s3_access_key"),
    (("staging", "secret_key"), "S3_SECRET_KEY", "s3_secret_key"),
    (("target", "password"), "TARGET_PASSWORD", "bytehouse_password"),
    (("target", "staging", "access_key"), "TARGET_S3_ACCESS_KEY", "the import's s3_access_key"),
    (("target", "staging", "secret_key"), "TARGET_S3_SECRET_KEY", "the import's s3_secret_key"),
)


# A dbList names no server.
_SERVERS = {
    "source": {
        "type": "mysql",
        "host": "{{ env.SOURCE_HOST }}",
        "user": "{{ env.SOURCE_USER }}",
        "password": "{{ env.SOURCE_PASSWORD }}",
    },
    "staging": {"url": "{{ env.STAGING_URL }}"},
    "target": {
        "type": "clickhouse",
        "host": "{{ env.TARGET_HOST }}",
        "user": "{{ env.TARGET_USER }}",
        "password": "{{ env.TARGET_PASSWORD }}",
    },
}


def print_yaml(files: Sequence[Path]) -> int:
    """Prints INI files or a DTS dbList as a YAML file, with variables in place of secrets."""
    if not files[1:] and is_db_list(files[0]):
        _print({**_SERVERS, "tables": read_db_list(files[0])})
        click.echo("A dbList names no server. Fill those in, or set the variables.", err=True)
        return 0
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
    _print(document)
    if variables:
        lead = "No secret was printed. Set these environment variables:"
        click.echo("\n".join([lead, *variables]), err=True)
    return 0


def _print(document: object) -> None:
    click.echo(yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100), nl=False)
