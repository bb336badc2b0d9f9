# The image for `maxdeck launch gke`. Build it in a clone, for the nodes' processor:
#
#   docker build --platform linux/amd64 --tag IMAGE .
#
# EXTRAS chooses maxdeck's extras, as in --build-arg EXTRAS=cuda,s3,wandb.
FROM python:3.12-slim

ARG EXTRAS=tpu,gcs,tokenizers
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/maxdeck
RUN pip install --no-cache-dir uv

# The requirements get their own layer, so that a change to the source does not install them again.
COPY pyproject.toml README.md LICENSE ./
RUN uv pip install --system --no-cache --compile-bytecode --requirements pyproject.toml --extra "$EXTRAS"

COPY . .
RUN uv pip install --system --no-cache --compile-bytecode --no-deps . && maxdeck --version

WORKDIR /work
CMD ["maxdeck", "doctor"]
