import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from maxdeck.engine import notices
from maxdeck.engine.runs import notifications
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.notifications import COMMAND_VARIABLE, URL_VARIABLE, notifying
from support import TINY, contents, maxdeck, refused, write_sentences

RUN = RunFolder(Path("runs/r"))
ALERT = {"type": "alert", "rule": "spike", "level": "warning", "text": "<!channel> $(touch hit)", "advice": "Look."}


@pytest.fixture
def webhook(monkeypatch):
    """The bodies that were posted. Its `statuses` are answered first."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posted, server.statuses = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/hooks/s3cret")
        monkeypatch.setattr(notifications, "RETRY_PAUSES", (0, 0))
        yield server
        server.shutdown()


def notices_of(*events):
    heard = []
    with notices.listening(heard.append), notifying(RUN) as notifier:
        for event in events:
            notifier(event)
    return heard


def test_a_job_reports_its_end_or_its_failure_once_and_stores_no_secret(webhook, monkeypatch):
    job = ["train", *TINY, f"dataset_path={write_sentences()}", "steps=3"]
    monkeypatch.setenv(COMMAND_VARIABLE, "exit 3 # s3cret")
    result = maxdeck(*job, "run_name=r")
    assert "it exited with 3" in result.err and "s3cret" not in result.err + result.out
    assert not [name for name, content in contents("runs").items() if b"s3cret" in content]
    maxdeck(*job, "run_name=nan", "learning_rate=1e30", "warmup_steps_fraction=0", code=1)
    refused(*job, "run_name=r", "base_mlp_dim=64")  # Before its log opens.
    ends = [(body["event"], body["run"], body["step"]) for body in webhook.posted if body["event"] != "alert"]
    assert ends == [("done", "runs/r", 2), ("failed", "runs/nan", 1), ("failed", "runs/r", None)]
    assert "cannot resume" in webhook.posted[-1]["text"]


def test_an_alerts_text_stays_text_and_a_rule_is_not_repeated(webhook, monkeypatch):
    monkeypatch.setenv(COMMAND_VARIABLE, 'cat >> input; echo "$MAXDECK_EVENT $MAXDECK_MESSAGE" >> told')
    assert not notices_of(ALERT | {"step": 7}, ALERT | {"step": 8})
    (body,) = webhook.posted
    assert body["text"] == "r: &lt;!channel&gt; $(touch hit) Look." and body["allowed_mentions"] == {"parse": []}
    assert Path("told").read_text() == "alert r: <!channel> $(touch hit) Look.\n" and not Path("hit").exists()
    assert json.loads(Path("input").read_text()).items() <= body.items() and (body["rule"], body["step"]) == (
        "spike",
        7,
    )


@pytest.mark.parametrize(
    ("statuses", "tries", "cause"), [([503, 429], 3, None), ([404], 1, "404"), ([500] * 3, 3, "500")]
)
def test_a_busy_server_is_tried_again_and_a_refusal_is_not(statuses, tries, cause, webhook):
    webhook.statuses += statuses
    heard = notices_of(ALERT)
    assert len(webhook.posted) == tries and [cause in text and "s3cret" not in text for text in heard] == [True] * bool(
        cause
    )


def test_a_command_that_hangs_is_ended(monkeypatch):
    monkeypatch.setenv(COMMAND_VARIABLE, "exec sleep 600")
    monkeypatch.setattr(notifications, "TIMEOUT_SECONDS", 0.1)
    assert "took over" in notices_of(ALERT)[0]


def test_other_hosts_say_nothing_and_a_url_is_checked_without_being_shown(webhook, monkeypatch):
    with contextlib.suppress(KeyError), notifying(RunFolder(RUN.path, host=1)):
        raise KeyError
    assert not webhook.posted
    monkeypatch.setenv(URL_VARIABLE, "hooks.example/s3cret")
    error = refused("train", "steps=1")
    assert "must start with https://" in error and "s3cret" not in error
