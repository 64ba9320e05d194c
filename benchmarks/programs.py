"""Programs installed beside this Python."""

import sysconfig
from pathlib import Path

_SCRIPTS = Path(sysconfig.get_path("scripts"))

MIGRATION_ASSETS = _SCRIPTS / "migration-assets"
TPCHGEN = _SCRIPTS / "tpchgen-cli"
