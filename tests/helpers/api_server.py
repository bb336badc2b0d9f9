"""Runs `maxdeck serve` in a process of its own, on loopback, with an OpenAI client for it."""

import os
import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support import PROGRAM, wait_until

openai = pytest.importorskip("openai")

KEY = "a-key-for-tests"


@contextmanager
def serving(model, log, *arguments, **variables):
    command = [*PROGRAM, "serve", model, "--port", "0", *map(str, arguments)]
    with log.open("w") as output, log.open() as shown_if_it_ends:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
        process.stdout = shown_if_it_ends
        try:
            wait_until(lambda: "/v1 " in log.read_text(), process)
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text()).group(0, 1)
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct)
            yield SimpleNamespace(process=process, port=int(port), client=client, log=log)
        finally:
            process.kill()
            process.wait()


def wait_for_warm_up(server):
    """Until then, the warm-up's own requests take the place of cached prefixes."""
    wait_until(lambda: "compiled:" in server.log.read_text(), server.process)
