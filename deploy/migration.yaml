source: {type: clickhouse, host: old.example, user: reader, password: "{{ env.SOURCE_PASSWORD }}"}
target: {type: clickhouse, host: new.example, user: writer, password: "{{ env.TARGET_PASSWORD }}"}
staging:
  url: s3://bucket/shop
  access_key: "{{ env.STAGING_ACCESS_KEY }}"
  secret_key: "{{ env.STAGING_SECRET_KEY }}"
tables:
  - shop.*
deployment: {name: shop}
dagster: {source_pool: old, target_pool: new}
