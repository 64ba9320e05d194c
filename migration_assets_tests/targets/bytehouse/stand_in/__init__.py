"""A stand-in for ByteHouse, which cannot run outside its vendor's cloud.

It takes ByteHouse's SQL over the native protocol with TLS, refuses what ByteHouse is documented
to refuse, and runs the rest on a real ClickHouse. It proves nothing about a live tenant.
"""

from migration_assets_tests.targets.bytehouse.stand_in.dialect import RefusalError
from migration_assets_tests.targets.bytehouse.stand_in.tenant import StandIn

__all__ = ["RefusalError", "StandIn"]
