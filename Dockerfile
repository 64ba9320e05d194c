# One image for the UI, the daemon, the workers and the commands.
FROM python:3.11-slim

COPY deploy/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY migration_assets /tmp/source/migration_assets
RUN pip install --no-cache-dir --no-deps /tmp/source

ENV DAGSTER_HOME=/opt/dagster/dagster_home
ENV MIGRATION_CONFIG=/etc/migration/migration.yaml
# One look at thousands of tables may outlast Dagster's default of a minute.
ENV DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS=600

RUN useradd --uid 1000 --create-home migration && install -d -o migration "$DAGSTER_HOME"
USER 1000
WORKDIR /home/migration

CMD ["migration-assets", "--help"]
