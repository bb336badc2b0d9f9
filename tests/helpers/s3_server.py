"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on PATH."""

import contextlib
import os
import random
import socket
import subprocess
import time
from unittest import mock


def free_ports(count):
    """SeaweedFS also takes each port plus 10000."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(12000, 22000)
        with contextlib.suppress(OSError), socket.socket() as one, socket.socket() as other:
            one.bind(("127.0.0.1", port))
            other.bind(("127.0.0.1", port + 10000))
            ports += [port] * (port not in ports)
    return ports


@contextlib.contextmanager
def s3_server(folder):
    """Yields a file system that has the bucket `bucket`, and points this process and its children at it."""
    import s3fs

    ports = dict(zip(("master", "volume", "filer", "s3"), free_ports(4), strict=True))
    flags = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=2000", "-volume.max=50", "-volume.minFreeSpace=0"]
    flags += [f"-{name}.port={port}" for name, port in ports.items()]
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    with mock.patch.dict(os.environ, variables):
        server = subprocess.Popen(["weed", "server", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            deadline = time.monotonic() + 120
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", ports["s3"])) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline, "SeaweedFS did not start"
                time.sleep(0.2)
            s3fs.S3FileSystem.clear_instance_cache()
            files = s3fs.S3FileSystem(use_listings_cache=False)
            files.mkdir("bucket")
            yield files
        finally:
            server.kill()
            server.wait()
