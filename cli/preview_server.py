"""Defines the hidden `maxdeck preview-server`, which previews jobs for the new-job screen in another process.

It reads one JSON request from each line of stdin: the text of a config, and the hardware's name. It answers with lines
of JSON, of which the last has "done". It exits when stdin closes.
"""

import json
import os
import queue
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from maxdeck.engine import notices
from maxdeck.engine.errors import InputError, first_line

if TYPE_CHECKING:
    from maxdeck.engine.jobs.job_preview import JobPreviewer


def preview_server() -> None:
    """Answer the new-job screen's requests for previews."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A library or a user's script may print.
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    previewer = _started_previewer()
    print(json.dumps({"done": True}), file=replies, flush=True)
    while True:
        for update in _answer(previewer, json.loads(requests.get())):
            print(json.dumps(update), file=replies, flush=True)


def _read_requests(requests: queue.Queue[str]) -> None:
    # A second reader of stdin, since Python cannot shut down while a thread is blocked on sys.stdin.
    for line in os.fdopen(os.dup(0)):
        requests.put(line)
    os._exit(0)  # The screen has gone, so the work in progress is for nobody.


def _started_previewer() -> "JobPreviewer":
    """Does the slow imports, while the user is still filling in the form."""
    from maxdeck.engine.config.schema import HardwareConfig
    from maxdeck.engine.parallel.devices import open_devices

    open_devices(HardwareConfig(hardware="cpu"))
    from transformers import AutoTokenizer  # noqa: F401

    from maxdeck.engine.jobs.job_preview import JobPreviewer

    return JobPreviewer()


def _answer(previewer: "JobPreviewer", request: dict[str, str]) -> Iterator[dict[str, Any]]:
    from maxdeck.engine.data.chat.fields import FIELDS_NOTICE

    heard: list[str] = []
    problems = []
    try:
        with notices.suppressed(), notices.listening(heard.append):
            yield from previewer.preview(request["config"], request["hardware"])
    except InputError as error:
        problems = [*error.problems]
    except Exception as error:  # One bad request must not end the server.
        problems = [f"{type(error).__name__}: {first_line(error)}"]
    notes = [text for text in dict.fromkeys(heard) if not text.startswith(FIELDS_NOTICE)]
    yield {"done": True, "notes": notes, "problems": [*map(notices.without_tokens, problems)]}
