"""An emulator of Cloud Storage on loopback. It knows no preconditions, so it cannot show a race for a lease."""

import contextlib
import os
from unittest import mock

from s3_server import free_ports


@contextlib.contextmanager
def gcs_server():
    """Yields a file system that has the bucket `bucket`, and points this process and its children at it."""
    (port,) = free_ports(1)
    address = f"http://127.0.0.1:{port}"
    variables = {"STORAGE_EMULATOR_HOST": address, "TENSORSTORE_GCS_HTTP_URL": address}
    # No client may look for credentials.
    variables |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "test", "NO_GCE_CHECK": "true", "GCE_METADATA_ROOT": address}
    variables |= {"FSSPEC_GS_TOKEN": "anon", "TENSORSTORE_GCS_HTTP_VERSION": "1"}
    with mock.patch.dict(os.environ, variables), mock.patch.dict("fsspec.config.conf", {"gs": {"token": "anon"}}):
        import gcsfs
        from gcp_storage_emulator.server import create_server

        server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
        with mock.patch("http.server.HTTPServer.request_queue_size", 1024):  # It answers one request at a time.
            server.start()
        try:
            gcsfs.GCSFileSystem.clear_instance_cache()
            files = gcsfs.GCSFileSystem(token="anon", use_listings_cache=False)
            # Soft deletion would keep every deleted checkpoint in this process's memory.
            files.call("PATCH", "b/bucket", json={"softDeletePolicy": {"retentionDurationSeconds": "0"}})
            yield files
        finally:
            server.stop()
