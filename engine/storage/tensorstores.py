"""Configures TensorStore for a folder on a disk or in a bucket."""

import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import first_line
from maxdeck.engine.storage.buckets import client, in_bucket

CONCURRENT_REQUESTS = 32
READ_CACHE = "cache_pool#reads"  # It holds OCDBT's index, and chunks only where a spec asks for that.
_READ_CACHE_BYTES = 2**28
_RETRIES = {"max_retries": 8}  # About two minutes. TensorStore's default would take a quarter of an hour to fail.


def new_context() -> Any:
    """Returns a context with the limits on requests, retries and caches."""
    import tensorstore

    requests = {"limit": CONCURRENT_REQUESTS}
    return tensorstore.Context(
        {
            READ_CACHE: {"total_bytes_limit": _READ_CACHE_BYTES},
            "file_io_concurrency": requests,
            "file_io_locking": {"mode": "none"},  # No file has two writers, and some file systems have no locks.
            "gcs_request_concurrency": requests,
            "gcs_request_retries": _RETRIES,
            "s3_request_concurrency": requests,
            "s3_request_retries": _RETRIES,
        }
    )


def folder_spec(folder: Path) -> dict[str, Any]:
    """Returns the kvstore spec of a folder, with the same endpoint as fsspec uses."""
    if not in_bucket(folder):
        return {"driver": "file", "path": f"{folder.resolve()}/"}
    files, name = client(folder)
    bucket, _, path = f"{name}/".partition("/")
    if str(folder).startswith("gs://"):
        return {"driver": "gcs", "bucket": bucket, "path": path}
    store: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": path}
    found = files.s3.meta
    if not found.endpoint_url.endswith(".amazonaws.com"):
        store |= {"endpoint": found.endpoint_url, "aws_region": found.region_name or "us-east-1"}
    return store | ({"aws_credentials": {"type": "environment"}} if "AWS_ACCESS_KEY_ID" in os.environ else {})


def cause(error: Exception) -> str:
    """Returns the cause of a TensorStore error, which names it only after a long chain of paths."""
    text = str(error)
    if found := re.search(r"os_error_code='(\d+)'", text):
        return os.strerror(int(found[1]))
    if (found := re.search(r"http_response_code='(\d+)'", text)) and int(found[1]) in [*HTTPStatus]:
        return f"the store answered {found[1]} {HTTPStatus(int(found[1])).phrase}"
    return first_line(error).partition(" [")[0].rstrip(".")
