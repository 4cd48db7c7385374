# From the repository's root: docker build -f deploy/Dockerfile -t podlease .
# This file has not been built by a Docker engine.
FROM python:3.12-slim AS build
ENV UV_PROJECT_ENVIRONMENT=/opt/podlease UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /build
RUN pip install --no-cache-dir 'uv>=0.13,<0.14'
COPY LICENSE README.md pyproject.toml uv.lock ./
COPY src src
RUN uv sync --frozen --no-dev --no-editable --extra server
# conda-forge's builds, which the tests run too. MinIO has stopped publishing new images.
RUN /opt/podlease/bin/python -c "import pathlib, shutil; from podlease.programs import ensure_program; \
[shutil.copy(ensure_program(name, pathlib.Path('fetched'), print), '/opt/podlease/bin') for name in ('minio', 'temporal')]"

FROM python:3.12-slim
RUN useradd --uid 1000 --create-home podlease && install -d -o podlease -g podlease /data
COPY --from=build /opt/podlease /opt/podlease
ENV PATH=/opt/podlease/bin:$PATH PODLEASE_HOME=/data PODLEASE_CACHE=/data/cache
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8000
CMD ["podlease", "serve", "--host", "0.0.0.0"]
