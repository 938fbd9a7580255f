# Build from the repository's root: docker build --file infra/Dockerfile .

FROM python:3.11.13-slim-bookworm AS base
RUN useradd --create-home --uid 10001 pinfold \
    && install --directory --owner pinfold --group pinfold /data /project
ENV PYTHONUNBUFFERED=1


# MinIO has withdrawn its own images. These are the static programs that the tests run.
FROM mambaorg/micromamba:2.3.2 AS minio
RUN micromamba create --yes --prefix /tmp/minio --channel conda-forge \
    minio-server=2025.01.20.14.49.07 minio-client=2025.08.13.08.35.41

FROM base AS store
COPY --from=minio /tmp/minio/bin/minio /tmp/minio/bin/mc /usr/local/bin/
COPY infra/access.py /opt/access.py
ENV MINIO_BROWSER=off MINIO_UPDATE=off
USER 10001
CMD ["minio", "server", "/data", "--address", ":9000"]


# The Prefect server and its workers share this one, so their versions cannot differ.
FROM base AS pinfold
# A local model needs OpenMP, which the slim image lacks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY requirements.lock /opt/pinfold/
RUN pip install --no-cache-dir --no-deps --requirement /opt/pinfold/requirements.lock
COPY . /opt/pinfold
RUN pip install --no-cache-dir --no-deps /opt/pinfold
ENV DO_NOT_TRACK=1 \
    DVC_NO_ANALYTICS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PYDANTIC_AI_NO_BANNER=1 \
    PYDANTIC_AI_NO_VERSION_CHECK=1 \
    PINFOLD_PROJECT=/project
USER 10001
RUN mkdir /home/pinfold/.cache
WORKDIR /project
CMD ["prefect", "worker", "start", "--pool", "pinfold", "--type", "process"]
