"""`maxdeck suite`: its file, its processes and its reports."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from maxdeck.engine.config.architecture import preset_files
from pseudo_terminal import INSTALLED, Terminal
from support import TINY, contents, maxdeck, refused

TOKEN, SCRIPT = "hf_" + "k" * 34, "<script>document.title='ran'</script>"
PLANTED = f"""
jobs:
  fine: config explain steps
  planted: inspect "{SCRIPT}" hf_access_token={TOKEN}
  after: inspect ${{planted}}
"""
TRAIN = f"train {' '.join(TINY)} dataset_type=synthetic"


def suite(text):
    Path("s.yml").write_text(text)
    return "s.yml"


def planned(*arguments):
    jobs = maxdeck("suite", "run", *arguments, "--dry-run", "--json", "--out", "o").rows()[0]["jobs"]
    return {job["name"]: [word.replace(str(Path.cwd()), ".") for word in job["arguments"]] for job in jobs}


def results(*arguments, code=1):
    found = json.loads(maxdeck("suite", "run", *arguments, "--out", "o", "--json", code=code).out)
    return {job["name"]: job for job in found["jobs"]}


def test_matrices_variables_and_what_a_job_needs():
    name = suite(
        """
variables: {size: steps=3 prompt='a b', more: "${size}"}
jobs:
  a: {matrix: {n: [1, 2], rate: {low: 1e-5}}, run: "maxdeck train ${more} learning_rate=${rate} data_shuffle_seed=${n}"}
  b: {matrix: {n: [1, 2]}, run: "convert ${a} ${out} --to $${n}"}
"""
    )
    assert [*planned(name)] == ["a-1-low", "a-2-low", "b-1", "b-2"]
    assert planned(name, "--only", "b-2", "dtype=float32") == {
        "a-2-low": [
            *("train", "steps=3", "prompt=a b", "learning_rate=1e-5", "data_shuffle_seed=2", "dtype=float32"),
            *("base_output_directory=./o/runs", "run_name=a-2-low"),
        ],
        "b-2": ["convert", "./o/runs/a-2-low", "./o/runs/b-2", "--to", "${n}"],
    }
    assert planned(name, "size=steps=9")["a-1-low"][1:3] == ["steps=9", "learning_rate=1e-5"]
    assert "Did you mean size" in refused("suite", "run", name, "sise=1") and not Path("o").exists()


def test_the_built_in_suites_at_both_sizes():
    assert len(planned("models")) == 3 * len(preset_files())
    assert 0 < len(planned("models", "--hardware", "v6e-8")) < 3 * len(preset_files())
    assert "load_parameters_path=Qwen/Qwen3-0.6B" in planned("post-training", "--hardware", "v6e-8")["pretrain"]
    assert all("hardware=tpu" in x and "simulate" not in x for x in planned("kernels", "--hardware", "v6e-8").values())
    assert "one host" in refused("suite", "run", "models", "--hardware", "v5p-128")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no jobs"),
        ("job: {a: train}", "Did you mean jobs"),
        ("jobs: {a: train, a: sft}", "has a twice"),
        ("jobs: {a: train, A: sft}", "already called A"),
        ("jobs: {../a: train}", "names a folder"),
        ("jobs: {a: rm -r x}", "should begin with one of"),
        ("jobs: {a: 'inspect ${b}', b: train}", "nor a job above"),
        ("jobs: {a: train run_name=x}", "Remove run_name=x"),
        ("jobs: {a: train 'x}", "quote is left open"),
        ("jobs: {a: {run: train, expect: loss is low}}", "cannot read"),
        ("jobs: {a: {run: doctor, expect: loss falls}}", "makes no run"),
        ("jobs: {a: {run: train, time_limit: soon}}", "not a duration"),
        ("variables: {x: '${x}'}\njobs: {a: 'train ${x}'}", "refers to itself"),
        (json.dumps({"jobs": {"a": {"run": "train", "matrix": {x: [*range(40)] for x in "xy"}}}}), "over 1,000 jobs"),
    ],
)
def test_a_bad_file(text, cause):
    assert cause in refused("suite", "run", suite(text)) and not Path("suites").exists()


def test_a_failure_in_each_report_and_a_rerun():
    jobs = results(suite(PLANTED))
    assert [job["state"] for job in jobs.values()] == ["passed", "failed", "skipped"]
    page = Path("o/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "1 of 3 passed" in page
    assert "| planted | **failed** |" in Path("o/report.md").read_text()
    assert not any(TOKEN.encode() in data for data in contents("o").values())
    maxdeck("suite", "report", "o", "--junit", "j.xml")
    junit = ElementTree.parse("j.xml").find("testsuite")
    assert [junit.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert SCRIPT in junit.find("testcase/failure").text
    assert "--force" in refused("suite", "report", "o", "--junit", "j.xml")
    assert "--rerun-failed" in refused("suite", "run", "s.yml", "--out", "o")
    again = results(
        suite("jobs: {fine: config explain steps, planted: config explain dtype}"), "--rerun-failed", code=0
    )
    assert again["fine"] == jobs["fine"] and sorted(contents("o/logs")) == ["fine.txt", "planted.txt", "planted@2.txt"]


@pytest.mark.slow
def test_expectations_and_a_time_limit():
    jobs = results(
        suite(
            f"""
jobs:
  met: {{run: {TRAIN} steps=20, expect: [loss falls by 0.5, loss < 5]}}
  missed: {{run: {TRAIN} steps=20, expect: [loss rises, reward > 0]}}
  endless: {{run: {TRAIN} steps=10000000, time_limit: 20s}}
"""
        )
    )
    assert [job["state"] for job in jobs.values()] == ["passed", "failed", "timed out"]
    assert "Expected loss rises; it went from" in jobs["missed"]["reason"] and "has only" in jobs["missed"]["reason"]
    assert len(jobs["met"]["curves"]["loss"]) == 20


@pytest.mark.slow
def test_the_live_table_and_ctrl_c():
    name = suite(f"jobs: {{long: {TRAIN} steps=10000000, never: doctor}}")
    with Terminal(INSTALLED, "suite", "run", name, "--out", "o") as terminal:
        terminal.expect("/10000000 steps, loss")
        assert "waiting" in terminal.text
        terminal.type("\x03")
        assert terminal.exit_code() == 128 + signal.SIGINT
        assert "stopped" in terminal.text and "--rerun-failed" in terminal.text
    assert any(Path("o/runs/long/checkpoints").iterdir()) and Path("o/report.html").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser():
    results(suite(PLANTED))
    quiet = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-gpu"
    browser = ["chromium", "--headless", "--no-sandbox", *quiet.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += ["--user-data-dir=profile", "--dump-dom", Path("o/report.html").absolute().as_uri()]
    parsed = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<script" not in parsed and "&lt;script&gt;document.title" in parsed
    assert "<title>s: 1 of 3 passed" in parsed and 'planted <span class="badge failed">failed' in parsed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["post-training", "models", "kernels"])
def test_a_built_in_suite_passes(name):
    assert {job["state"] for job in results(name, code=0).values()} == {"passed"}
