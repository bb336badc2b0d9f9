"""The new-job screen, its previews, and the questions that it shares with `init`."""

import asyncio
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import typer
import yaml
from forms import assert_both_sizes, type_text
from references import save_chat_model

from maxdeck.cli.main import app
from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.show import defaults
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.job_draft import JobDraft
from maxdeck.engine.jobs.job_preview import JobPreviewer
from maxdeck.engine.jobs.questions import HARDWARE, JOBS, REWARDS, answers_of, config_text
from maxdeck.engine.launch.launchers import LAUNCHERS
from maxdeck.engine.rl.rewards import BUILT_IN
from maxdeck.tui import preview_client
from maxdeck.tui.screens.new_job import NewJob
from screens import LARGE, driven, showing
from support import TINY, maxdeck, refused, write_jsonl

TOKEN = "hf_" + "a" * 30
ROWS = {
    "sft": lambda n: {"id": n, "instruction": f"Say {n}.", "output": f"It is [b]{n}\x1b[2J."},
    "dpo": lambda n: {"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": "No."},
    "rl": lambda n: {"question": f"What is {n} + 1?", "answer": str(n + 1)},
    "finetune": lambda n: {"text": f"Line {n} of a long story.", "year": 1900},
}


def prepare(job="sft"):
    save_chat_model("model")
    return write_jsonl("rows.jsonl", map(ROWS[job], range(100)))


def previewed(previewer, answers, hardware="", **keys):
    text = config_text(JobDraft({"model": "model", "data": "rows.jsonl", **answers}, keys).settings())
    return {name: part for update in previewer.preview(text, hardware) for name, part in update.items()}


def servers():
    children = psutil.Process().children()
    return [x for x in children if x.status() != psutil.STATUS_ZOMBIE and "preview-server" in x.cmdline()]


@pytest.fixture
def without_previews(monkeypatch):
    """A server that is never ready, for the tests that look only at the form."""
    monkeypatch.setattr(preview_client, "PROGRAM", (sys.executable, "-c", "import sys; sys.stdin.read()"))


@pytest.mark.parametrize(
    ("job", "fields", "learned"),
    [
        ("sft", "instruction → prompt, output → reply. Unused: id.", ["It is [b]0\x1b[2J.</s>"]),
        ("dpo", "prompt → prompt, chosen → chosen, rejected → rejected. Unused: none.", ["It is 0.</s>", "No.</s>"]),
        ("rl", "question → prompt, answer → reference answer. Unused: none.", []),
        ("finetune", "text → document. Unused: year.", ["<s>Line 0 of a long story.</s>"]),
    ],
    ids=ROWS,
)
def test_a_preview_has_the_masks_and_the_steps_of_the_job(job, fields, learned):
    prepare(job)
    draft = JobDraft({"job": job, "model": "model", "data": "rows.jsonl", "epochs": "3"}, {}, "job")
    data = previewed(JobPreviewer(), draft.answers)["data"]
    first = [example for example in data["examples"] if example["origin"] == "rows.jsonl, line 1"]
    assert first and [part["text"] for example in first for part in example["parts"] if part["learned"]] == learned
    assert data["fields"] == fields
    if job == "rl":
        assert data["steps"] == math.ceil(3 * 95 / 4)  # Five prompts are held out, and a step takes four.
        return
    draft.write()
    last_step = data["steps"] - 1
    assert maxdeck("data", "preview", "job.yml", "--step", last_step).out
    assert "The data ends" in refused("data", "preview", "job.yml", "--step", last_step + 1)


def test_a_preview_follows_each_edit_and_a_changed_file():
    prepare()
    previewer = JobPreviewer()
    whole = previewed(previewer, {"job": "sft"}, "v6e-8", global_batch_size="8", packing="false")
    lora = previewed(previewer, {"job": "sft", "lora": "8"}, "v6e-8", global_batch_size="8", packing="false")
    assert lora["plan"]["memory"]["optimizer"] < whole["plan"]["memory"]["optimizer"]
    assert lora["data"] is whole["data"] and whole["plan"]["hardware"] == "v6e-8"
    write_jsonl("rows.jsonl", map(ROWS["sft"], range(200)))
    longer = previewed(previewer, {"job": "sft"}, "v6e-8", global_batch_size="8", packing="false")
    assert longer["data"]["steps"] > whole["data"]["steps"]
    large = {"job": "pretrain", "model": "llama3.1-70b", "data": ""}
    assert not previewed(previewer, large, "v6e-8")["plan"]["fits"]
    assert previewed(previewer, large, "v5p-128")["plan"]["fits"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["sft", "load_parameters_path=model", "enable_lora=true", "lora_rank=4", "lora_module_path=[q,v]"],
        ["sft", "load_parameters_path=model", "enable_lora=true", "train_data_columns=instruction,output"],
        ["base", "load_parameters_path=model", "use_rl=true", "reward_functions=format", "system_prompt=[1] none"],
        ["rl", "load_parameters_path=model", "reward_functions_path=r.py", "reward_functions=a", "grpo_beta=1e-5"],
        ["dpo", "model_name=model", "dpo_algo=orpo", "prompt=007"],
        ["distillation", "load_parameters_path=model", "teacher_overrides.load_parameters_path=model"],
        ["base", *TINY, "steps=5", "hardware=cpu"],
    ],
    ids=["LoRA", "columns", "RL without its template", "rewards", "DPO", "distillation", "from scratch"],
)
def test_a_clone_has_every_setting_of_its_run(arguments):
    original = load_job([*arguments, f"dataset_path={prepare()}"]).flat()
    changed = {key: value for key, value in original.items() if value != defaults()[key]}
    JobDraft(*answers_of(changed | {"hf_access_token": TOKEN}), "clone", is_clone=True).write()
    assert load_job(["clone.yml"]).flat() == original | {"run_name": "clone"}
    assert TOKEN not in Path("clone.yml").read_text()


def test_a_draft_replaces_nothing_and_inherits_from_no_neighbour():
    prepare()
    answers = {"job": "sft", "model": "model", "data": "rows.jsonl"}
    Path("sft.yml").write_text("enable_lora: true\n")
    Path("runs/sft-rows").mkdir(parents=True)
    JobDraft(answers, {}).write()
    assert not load_job(["sft-rows-2.yml"]).lora.enable_lora
    for name, message in (("sft", "sft.yml exists"), ("sft-rows", "such as sft-rows-3"), ("a/b", "plain folder")):
        with pytest.raises(InputError, match=message):
            JobDraft(answers, {}, name).write()
    with pytest.raises(InputError, match="prompt holds an access token"):
        JobDraft(answers, {"prompt": TOKEN}, "leak").write()
    assert sorted(path.name for path in Path().glob("*.yml")) == ["sft-rows-2.yml", "sft.yml"]


def test_init_and_the_screen_write_the_same_config():
    prepare("rl")
    answers = {"job": "rl", "model": "model", "data": "rows.jsonl", "hardware": "cpu"}
    flags = [f"--{name}={answer}" for name, answer in answers.items()]
    for more in ({}, {"lora": "4", "length": "300", "epochs": "2", "rewards": "math"}, {"learning-rate": "1e-3"}):
        maxdeck("init", "job.yml", "--force", *flags, *(f"--{name}={answer}" for name, answer in more.items()))
        assert Path("job.yml").read_text() == config_text(JobDraft(answers | more, {}, "job").settings())
        rate = "1e-3" if "learning-rate" in more else "3e-5" if "lora" in more else "3e-6"
        assert yaml.safe_load(Path("job.yml").read_text())["learning_rate"] == rate
    for flag in ("--lora=0", "--epochs=x", "--learning-rate=-1", "--rewards=speed", "--rewards=absent.py"):
        assert flag.partition("=")[0] + ": " in refused("init", "other.yml", *flags, flag)


def test_the_offered_names_are_those_that_the_commands_take():
    commands = typer.main.get_command(app).commands
    offered = {option.name: option.metavar for option in commands["init"].params}
    assert offered["job"].split("|") == [*JOBS] and offered["hardware"].split("|") == [*HARDWARE]
    assert [*REWARDS] == [",".join(BUILT_IN), *BUILT_IN]
    for name, launcher in LAUNCHERS.items():
        required = {
            option.opts[0].removeprefix("--"): option.required for option in commands["launch"].commands[name].params
        }
        assert all(required[option.flag] == option.is_required for option in launcher.options)
        assert {key for key in required if required[key]} <= {"hardware", *(x.flag for x in launcher.options)}


@driven
async def test_the_screen_previews_as_the_user_types():
    prepare()
    write_jsonl("pairs.jsonl", map(ROWS["dpo"], range(100)))
    async with showing(lambda: NewJob("model")) as user:
        form = user.app.screen.form
        await user.sees("Pick the data", "Estimates for this CPU", "s a step", seconds=120)
        await user.sees("rows.jsonl", after=["down", "down", "enter"])
        await user.sees("+ It is [b]0\\x1b[2J.</s>", "output → reply", after=[*"rows", "enter"])
        await user.sees("Estimates for h100-1", after=["down", *"h100-1"])
        form.focus_field("lora")
        await user.sees("2e-4", "x 64 tokens", after=["1", "down", *"64"])
        await assert_both_sizes(user, "new-job")
        await user.sees("! num_epoch=x should be", "output → reply", after=["down", "x", "down"])
        await user.pilot.press("up", "backspace")
        form.set_value("job", "dpo")
        await user.sees("There is a problem", "expected the")
        form.set_value("data", "pairs.jsonl")
        await user.sees("+ It is 0.</s>", "chosen")
        assert len(servers()) == 1
    assert not servers() and not [*Path().glob("*.yml")]


@driven
async def test_a_clone_starts_on_its_rate_and_keeps_every_key(without_previews):
    settings = {"use_sft": True, "load_parameters_path": "model", "dataset_path": "rows.jsonl", "learning_rate": 1e-4}
    settings |= {"enable_lora": True, "lora_rank": 4, "packing": False, "lora_module_path": ["q", "v"], "steps": 7}
    async with showing(lambda: NewJob(settings=settings, name="again")) as user:
        await user.sees("Clone with edits", "Which peak learning rate?")
        await assert_both_sizes(user, "clone", volatile=[r"─* starting the preview.{0,8}? ─"])
        await user.sees("Search the keys", after=[*"3e-4", "ctrl+f"])
        await type_text(user, "warm-up from 0")
        await user.sees("warmup_steps_fraction")
        await user.sees("The share of the schedule", "Clone with edits", after=["enter"])
        await user.pilot.press(*"0.5")
        draft = user.app.screen.form.draft
    draft.write()
    written = yaml.safe_load(Path("again.yml").read_text())
    del settings["use_sft"]
    assert written.items() >= (settings | {"learning_rate": "3e-4", "warmup_steps_fraction": 0.5}).items()


@driven
async def test_a_clone_of_another_model_drops_the_stored_shape(without_previews):
    settings = {"load_parameters_path": "model", "architecture": {"model_type": "llama"}, "head_dim": 8, "steps": 7}
    async with showing(lambda: NewJob(settings=settings), LARGE) as user:
        form = user.app.screen.form
        for model, keys in (("other", {"steps"}), ("model", {"architecture", "head_dim", "steps"})):
            form.set_value("model", model)
            await user.until(lambda keys=keys: form.draft.keys.keys() == keys)
        assert form.draft.keys["head_dim"] == "8"


@driven
async def test_a_job_that_refuses_to_start_keeps_its_form(without_previews):
    save_chat_model("model")
    Path("rows.jsonl").write_text("{")
    async with showing(lambda: NewJob("model"), LARGE) as user:
        form = user.app.screen.form
        await user.sees("! The job needs this.", after=["ctrl+s"])
        await type_text(user, TOKEN)
        await user.sees("! This holds an access token", after=["ctrl+s"])
        await type_text(user, "rows.jsonl")
        await user.sees("The job did not start.", "rows.jsonl, line 1", after=["ctrl+s"], seconds=120)
        assert form.values["data"] == "rows.jsonl" and not [*Path().glob("*.yml"), *Path().glob("runs/*")]
        await user.sees("lose what you have entered?", after=["escape"])
        await user.sees("$ maxdeck train sft-rows.yml --detach", after=["n"])


@driven
async def test_a_job_is_submitted_through_launch_once_confirmed(without_previews, monkeypatch):
    prepare()
    Path("bin").mkdir()
    slurm = {"sbatch": '{ echo "$@"; cat; } > submitted.sh; echo 7', "scontrol": ""}
    slurm["squeue"] = 'case "$*" in *--jobs=7*) echo COMPLETED None;; esac'
    for name, script in slurm.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    async with showing(lambda: NewJob("model", "rows.jsonl"), LARGE) as user:
        user.app.screen.form.focus_field("hardware")
        await user.sees("--partition", "base_output_directory", after=[*"h100-16"])
        await user.sees("launch sky", "--infra", after=["down", "right"])
        await user.sees("--spot --yes", after=["down", "down", "right"])
        await user.sees("--partition", after=["up", "up", "left"])
        await user.sees("Submit this job to h100-16?", after=["down", *"big", "ctrl+s"])
        await user.sees("--partition=big", "New job", after=["n"])
        assert not Path("sft-rows.yml").exists()
        await user.sees("Submit this job", after=["ctrl+s"])
        await user.sees("Overview", "sft-rows", after=["y"])
    script = Path("submitted.sh").read_text()
    assert "--partition=big" in script and "run_name: sft-rows" in script and "use_sft" in script
    assert yaml.safe_load(Path("sft-rows.yml").read_text())["hardware"] == "gpu"


@driven
async def test_a_half_typed_remote_name_is_not_looked_up_and_a_preset_is_pretrained(without_previews):
    async with showing(NewJob) as user:
        form = user.app.screen.form
        await user.sees("Press Enter to look this name up.", after=["down", *"someone/mod"])
        assert form.preview_request() is None
        await user.pilot.press("enter")
        assert "someone/mod" in form.preview_request()["config"]
        await user.sees("preset, 8.03B", after=["up", "enter", *"llama3.1-8b"])
        await user.sees("pretrain", "tokenizer", after=["enter"])


@driven
async def test_a_stuck_or_dead_preview_process_is_replaced(monkeypatch):
    server = """
import asyncio
import json, sys, time
print(json.dumps({"done": True}), flush=True)
for line in sys.stdin:
    wish = json.loads(line)["wish"]
    print(json.dumps({"stage": wish}), flush=True)
    time.sleep(1000 if wish == "hang" else 0)
    sys.exit(3) if wish == "die" else print(json.dumps({"done": True, "wish": wish}), flush=True)
"""
    monkeypatch.setattr(preview_client, "PROGRAM", (sys.executable, "-c", server))
    monkeypatch.setattr(preview_client, "STALE_SECONDS", 0.1)
    updates = asyncio.Queue()
    client = preview_client.PreviewClient(updates.put_nowait)
    running = asyncio.create_task(client.run())
    heard = []
    for wishes, count in ((["overtaken", "hang"], 1), (["a"], 2), (["die"], 2), (["b"], 2)):
        for wish in wishes:
            client.ask({"wish": wish})
        heard += [await asyncio.wait_for(updates.get(), 60) for _ in range(count)]
    assert [update.get("stage") or update.get("wish") for update in heard] == ["hang", "a", "a", "die", None, "b", "b"]
    assert "process ended" in heard[4]["problems"][0] and len(servers()) == 1
    running.cancel()
    await asyncio.wait([running])
    assert not servers()


def test_the_screens_load_neither_jax_nor_a_tokenizer():
    save_chat_model("model")
    script = """
import asyncio, json, sys
from pathlib import Path
from maxdeck.tui.app import MaxdeckApp
from maxdeck.tui.screens.bringup import BringupWizard
from maxdeck.tui.screens.convert import ConvertWizard
from maxdeck.tui.screens.new_job import NewJob
from maxdeck.tui.terminal import DisplayOptions

async def visit():
    for screen in (NewJob, ConvertWizard, BringupWizard):
        async with MaxdeckApp(lambda: screen("model"), DisplayOptions()).run_test() as pilot:
            while getattr(pilot.app.screen, "source", True) is None:
                await pilot.pause(0.1)
            await pilot.press("right", "down", "enter")

asyncio.run(visit())
print(json.dumps([*sys.modules]))
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=True, timeout=120)
    assert not {*json.loads(done.stdout)} & {"jax", "grain", "transformers", "tokenizers", "torch"}
