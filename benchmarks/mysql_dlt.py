"""The rival's whole job. It runs in its own venv, with its addresses in dlt's variables."""

import dlt
from dlt.sources.sql_database import sql_table

if __name__ == "__main__":
    pipeline = dlt.pipeline("lineitem", destination="clickhouse", dataset_name="dlt")
    lineitem = sql_table(table="lineitem", backend="connectorx")
    pipeline.run(lineitem, loader_file_format="parquet")
