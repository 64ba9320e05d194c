"""A local stand-in for MaxCompute, which the real pyodps client talks to."""

from migration_assets_tests.sources.maxcompute.stand_in.service import StandIn

__all__ = ["StandIn"]
