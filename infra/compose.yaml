# python infra/access.py passwords
# docker compose --file infra/compose.yaml up --detach --build
name: pinfold

x-service: &service
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-pinfold: &pinfold {context: .., dockerfile: infra/Dockerfile, target: pinfold}
x-store: &store {context: .., dockerfile: infra/Dockerfile, target: store}
x-probe: &probe {interval: 10s, timeout: 5s, retries: 5, start_period: 2m}

x-client: &client
  AWS_DEFAULT_REGION: us-east-1
  PINFOLD_STORE: s3://pinfold/store?endpointurl=http://store:9000
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: &login pinfold:${PREFECT_PASSWORD:?run python infra/access.py passwords}
  PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1

x-worker: &worker
  <<: *service
  build: *pinfold
  # The models' keys, such as OPENAI_API_KEY.
  env_file: [{path: models.env, required: false}]
  stop_grace_period: 30s
  depends_on:
    prefect: {condition: service_healthy}
    store-setup: {condition: service_completed_successfully}
  healthcheck:
    <<: *probe
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/health')"]

services:
  postgres:
    <<: *service
    image: postgres:17.6-bookworm
    user: postgres
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run python infra/access.py passwords}
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *probe
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]

  prefect:
    <<: *service
    build: *pinfold
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_API_AUTH_STRING: *login
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:${PREFECT_PORT:-4200}/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/pinfold/ui
    networks: [default, database]
    ports: ["127.0.0.1:${PREFECT_PORT:-4200}:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]

  store:
    <<: *service
    build: *store
    environment:
      MINIO_ROOT_USER: pinfold-admin
      MINIO_ROOT_PASSWORD: &admin ${ADMIN_PASSWORD:?run python infra/access.py passwords}
    ports: ["127.0.0.1:${S3_PORT:-9000}:9000"]
    volumes: ["store:/data"]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]

  store-setup:
    <<: *service
    build: *store
    restart: "no"
    command: python /opt/access.py provision http://store:9000
    environment:
      ADMIN_PASSWORD: *admin
      READER_PASSWORD: ${READER_PASSWORD:?run python infra/access.py passwords}
      APPROVER_PASSWORD: ${APPROVER_PASSWORD:?run python infra/access.py passwords}
      WORKER_PASSWORD: &worker-key ${WORKER_PASSWORD:?run python infra/access.py passwords}
      RELEASER_PASSWORD: &releaser-key ${RELEASER_PASSWORD:?run python infra/access.py passwords}
    depends_on:
      store: {condition: service_healthy}

  worker:
    <<: *worker
    command: prefect worker start --pool pinfold --type process --install-policy never --with-healthcheck
    environment:
      <<: *client
      AWS_ACCESS_KEY_ID: pinfold-worker
      AWS_SECRET_ACCESS_KEY: *worker-key
    volumes: ["project:/project", "worker-cache:/home/pinfold/.cache"]

  releaser:
    <<: *worker
    command: prefect worker start --pool pinfold-releaser --type process --install-policy never --with-healthcheck
    environment:
      <<: *client
      AWS_ACCESS_KEY_ID: pinfold-releaser
      AWS_SECRET_ACCESS_KEY: *releaser-key
      # What the watcher hands to a bundle's code in place of its own.
      PINFOLD_WORKER_AWS_ACCESS_KEY_ID: pinfold-worker
      PINFOLD_WORKER_AWS_SECRET_ACCESS_KEY: *worker-key
    volumes: ["project:/project", "releaser-cache:/home/pinfold/.cache"]

networks:
  database: {internal: true}

volumes:
  postgres:
  store:
  project:
  worker-cache:
  releaser-cache:
