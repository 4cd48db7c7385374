# The API, a worker, PostgreSQL, Temporal and MinIO on one machine. Settings go in deploy/.env.
# This file has not been run by a Docker engine.
name: podlease

x-image: &image
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped

x-waiting: &waiting {interval: 5s, timeout: 10s, retries: 24}

x-settings: &settings
  PODLEASE_PROVIDER: ${PODLEASE_PROVIDER:-local}
  PODLEASE_SECRET_KEY: ${PODLEASE_SECRET_KEY:?set it in deploy/.env}
  PODLEASE_DATABASE_URL: postgresql://podlease:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/podlease
  TEMPORAL_ADDRESS: temporal:7233
  RUNPOD_API_KEY: ${RUNPOD_API_KEY:-}
  VAST_API_KEY: ${VAST_API_KEY:-}
  PODLEASE_MAX_PODS: ${PODLEASE_MAX_PODS:-}
  PODLEASE_MAX_USD_PER_HOUR: ${PODLEASE_MAX_USD_PER_HOUR:-}
  PODLEASE_WEBHOOK_URL: ${PODLEASE_WEBHOOK_URL:-}
  PODLEASE_WEBHOOK_SECRET: ${PODLEASE_WEBHOOK_SECRET:-}
  # Rented pods can't reach this default: give MinIO a public address, or name another bucket.
  MINIO_ENDPOINT: ${MINIO_ENDPOINT:-http://minio:9000}
  MINIO_ACCESS_KEY: ${MINIO_ACCESS_KEY:-podlease}
  MINIO_SECRET_KEY: ${MINIO_SECRET_KEY:?set it in deploy/.env}
  MINIO_BUCKET: ${MINIO_BUCKET:-podlease}

x-needs: &needs
  postgres: {condition: service_healthy}
  temporal: {condition: service_healthy}
  minio: {condition: service_healthy}

services:
  api:
    <<: *image
    command: [podlease, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      PODLEASE_TOKEN: ${PODLEASE_TOKEN:?set it in deploy/.env}
    ports: ["127.0.0.1:8000:8000"]
    depends_on: *needs
    healthcheck:
      <<: *waiting
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz')"]

  worker:
    <<: *image
    command: [podlease, worker]
    environment: *settings
    stop_grace_period: 30s
    depends_on: *needs

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: podlease
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *waiting
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, podlease]

  # Temporal's single-process server, on SQLite. It checks no credentials, so no port of it is published.
  temporal:
    <<: *image
    command: [temporal, server, start-dev, --headless, --ip, 0.0.0.0, --port, "7233", --db-filename, /data/temporal.db]
    volumes: [temporal:/data]
    healthcheck:
      <<: *waiting
      test: [CMD, temporal, operator, namespace, describe, --namespace, default, --address, "127.0.0.1:7233"]

  minio:
    <<: *image
    # On a single drive, a folder is a bucket.
    command: [sh, -c, 'mkdir -p "/data/minio/$$MINIO_BUCKET" && exec minio server /data/minio --address 0.0.0.0:9000']
    environment:
      MINIO_ROOT_USER: ${MINIO_ACCESS_KEY:-podlease}
      MINIO_ROOT_PASSWORD: ${MINIO_SECRET_KEY:?set it in deploy/.env}
      MINIO_BUCKET: ${MINIO_BUCKET:-podlease}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [minio:/data]
    healthcheck:
      <<: *waiting
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]

volumes:
  postgres:
  temporal:
  minio:
