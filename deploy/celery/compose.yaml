name: migration

x-dagster: &dagster
  image: migration-assets:latest
  pull_policy: never
  init: true
  restart: unless-stopped
  env_file: ../secrets.env
  environment:
    DAGSTER_PG_HOST: ${MAIN_HOST:-postgres}
    DAGSTER_PG_PORT: "5432"
    CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?}@${MAIN_HOST:-redis}:6379/0
    CELERY_RESULT_BACKEND: redis://:${REDIS_PASSWORD:?}@${MAIN_HOST:-redis}:6379/1
  configs:
    - {source: instance, target: /opt/dagster/dagster_home/dagster.yaml}
    - {source: migration, target: /etc/migration/migration.yaml}

x-after-daemon: &after-daemon
  # The first to connect creates Dagster's tables.
  depends_on:
    daemon: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: dagster
      POSTGRES_PASSWORD: ${DAGSTER_PG_PASSWORD:?}
    ports: ["${MAIN_HOST:-127.0.0.1}:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, dagster]
      interval: 2s
      retries: 60

  # It keeps nothing: a run whose message is lost times out and is retried.
  redis:
    image: redis:7
    init: true
    restart: unless-stopped
    user: redis
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:?}
    command: [sh, -c, 'echo "requirepass $$REDIS_PASSWORD" | redis-server - --save ""']
    ports: ["${MAIN_HOST:-127.0.0.1}:6379:6379"]

  daemon:
    <<: *dagster
    command: dagster-daemon run --module-name migration_assets.definitions
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_started}
    healthcheck:
      test: [CMD, dagster-daemon, liveness-check]
      interval: 30s
      start_period: 2m

  # The UI has no login, so it is published on loopback only.
  ui:
    <<: [*dagster, *after-daemon]
    command: dagster-webserver --module-name migration_assets.definitions --host 0.0.0.0 --port 3000
    ports: ["127.0.0.1:3000:3000"]

  # A new process for each run reads the current definitions. With no prefetch, a busy worker
  # holds back no run that an idle one could take.
  worker:
    <<: [*dagster, *after-daemon]
    command: >-
      celery --app dagster_celery.app worker --queues dagster --concurrency 1
      --max-tasks-per-child 1 --disable-prefetch --loglevel info
    deploy: {replicas: 2}

configs:
  instance: {file: dagster.yaml}
  migration: {file: ../migration.yaml}

volumes:
  postgres: {}
