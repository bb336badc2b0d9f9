"""The convert and bring-up wizards."""

import json
from pathlib import Path

import numpy as np
import pytest
from forms import assert_both_sizes, type_text
from references import CONFIGS, save_chat_model, save_reference, their_logprobs

from maxdeck.engine.bringup.report import LayerMatch, layer_line, read_report, step_lines
from maxdeck.engine.config.architecture import preset_files
from maxdeck.engine.launch.tasks import TaskStatus
from maxdeck.tui.screens import wizard
from maxdeck.tui.screens.bringup import BringupWizard
from maxdeck.tui.screens.convert import ConvertWizard
from maxtext_trees import maxtext_weights, save_item, under
from screens import Tmux, driven, needs_tmux, showing
from support import logprobs, maxdeck, write_sentences

LLAMA = ("llama", CONFIGS["qwen3"][1] | {"tie_word_embeddings": False, "head_dim": 8, "rms_norm_eps": 1e-5})
NEW = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
NEW |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = [LayerMatch(0, 4, True, "mlp", 3e-7, 1e-4), LayerMatch(1, 4, False, "mlp input", 0.2, 1e-4)]
REPORT = [
    "The nearest family is llama.",
    "  config keys that it does not read: [b]rope",
    *step_lines("fit", True, []),
    *step_lines("table", True, ["unlike llama: attention.bias is True, not False"]),
    *step_lines("suite", True, ["on a tiny model: logits and gradients"]),
    *map(layer_line, LAYERS),
    *step_lines("verify", False, ["The first to differ is layer 1's mlp input, by 2.0e-01."]),
    "Not done.",
]


@pytest.fixture(autouse=True)
def with_an_empty_hub_cache(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")


class ScriptedTask:
    """Stands in for a running command, whose output the test writes."""

    title = "a task"
    command = "maxdeck ..."

    def __init__(self, monkeypatch):
        self.status = TaskStatus("running", None, 3, "", "")
        self.started = []
        monkeypatch.setattr(wizard, "start_task", lambda arguments, title: self.started.append(arguments) or self)

    def read(self):
        return self.status

    def prints(self, lines, state="running", errors=""):
        self.status = TaskStatus(state, None, 3, "".join(f"{line}\n" for line in lines), errors)


def publish_new_architecture():
    model = save_reference(("olmo2", NEW), "model")
    Path("model/config.json").write_text(json.dumps({"model_type": "olmo2", **NEW}))  # The same in every release.
    return model


def test_a_report_reads_back_as_it_was_written():
    report = read_report("\n".join([*REPORT, "[x] half a li"]))
    assert report.passed == {"fit": True, "table": True, "suite": True, "verify": False} and report.layers == LAYERS
    assert report.notes["suite"] == ["on a tiny model: logits and gradients"] and report.ending == ["Not done."]
    assert len(report.survey) == 2
    assert not read_report(layer_line(LayerMatch(0, 1, False, "mlp", float("nan"), 1e-4)) + "\n").layers[0].holds


@driven
async def test_convert_goes_back_and_forward_and_keeps_its_answers(monkeypatch):
    save_reference(LLAMA, "model")
    Path("model-maxtext").mkdir()
    task = ScriptedTask(monkeypatch)
    async with showing(ConvertWizard) as user:
        await user.sees("What can be converted")
        await assert_both_sizes(user, "convert-model")
        await user.sees("! absent was not found.", after=[*"absent", "enter", "enter"])
        await user.sees("write to", after=[*"model", "ctrl+s"])
        await user.sees("convert model model-maxtext-2 --to maxtext", after=["right"])
        await user.sees("--dtype bfloat16", after=["down", "b"])
        await assert_both_sizes(user, "convert-options")
        await user.sees("What can be converted", after=["escape"])
        await user.sees("--to maxtext --dtype bfloat16", after=["ctrl+s"])
        await user.sees("A source is never replaced", after=["down", "down", "down", *"model", "ctrl+s"])
        await user.sees("! Write key=value", after=[*"-out", "down", *"-f", "ctrl+s"])
        await type_text(user, "token=hf_" + "a" * 30)
        await user.sees("! This holds an access token", after=["ctrl+s"])
        assert not task.started
        await type_text(user, "scan_layers=false")
        await user.sees("Converting...", after=["ctrl+s"])
        assert [*map(" ".join, task.started)] == [
            "convert model ./-out scan_layers=false --to maxtext --dtype bfloat16"
        ]
        task.prints([], "failed", "error: The disk is full.\n")
        await user.sees("The disk is full.", "run again")
        await assert_both_sizes(user, "convert-result")
        await user.sees("scan_layers=false", "write to", after=["escape"])


@driven
async def test_a_lora_run_is_exported_merged_or_as_an_adapter():
    save_chat_model("model")
    keys = ["load_parameters_path=model", f"dataset_path={write_sentences()}", "max_target_length=16", "steps=1"]
    maxdeck("train", *keys, "global_batch_size=8", "enable_lora=true", "eval_interval=-1", "run_name=tuned")
    async with showing(lambda: ConvertWizard("runs/tuned/checkpoints/0")) as user:
        await user.sees("tuned-0-hf --to hf", "--merge-lora")
        await user.sees("Wrote tuned-0-hf", after=["ctrl+s"], seconds=120)
        await user.sees("tuned-0-hf-2", after=["escape"])
        await user.sees("tuned-0-peft --to peft", after=["p"])
        assert "--merge-lora" not in user.screen
    assert Path("tuned-0-hf/model.safetensors").exists()


@driven
async def test_bringup_shows_each_step_and_layer_as_it_is_reported(monkeypatch):
    publish_new_architecture()
    families = [file for file in preset_files() if file.decoder_block in ("gemma2", "mixtral")]
    monkeypatch.setattr("maxdeck.tui.screens.bringup.preset_files", lambda: families)  # New families change nothing.
    task = ScriptedTask(monkeypatch)
    async with showing(BringupWizard) as user:
        await user.sees("need no bring-up")
        await assert_both_sizes(user, "bringup-model")
        await user.sees("olmo2 is a new architecture", after=[*"model", "ctrl+s"])
        await assert_both_sizes(user, "bringup-options")
        await user.sees("! --layers is all, none or a number", after=["down", "x", "ctrl+s"])
        await user.sees("[>] fit", after=["2", "ctrl+s"])
        task.prints(REPORT[:3])
        await user.sees("[x] fit", "[>] table", "[b]rope")
        task.prints(REPORT[:8])
        await user.sees("[>] verify", "1 of 4 match", "3.0e-07")
        task.prints(REPORT, "failed")
        await user.sees("[!] verify", "DIFFERS", "Fix olmo2/model.py", "run again")
        await assert_both_sizes(user, "bringup-checklist")
        await user.pilot.press("r")
        await user.until(lambda: len(task.started) == 2)
    assert task.started == 2 * [["bringup", "model", "--out", "olmo2", "--layers", "2", "--yes"]]


@driven
async def test_readonly_starts_nothing(monkeypatch):
    save_reference(LLAMA, "model")
    task = ScriptedTask(monkeypatch)
    async with showing(lambda: ConvertWizard("model"), is_readonly=True) as user:
        await user.sees("write to")
        await user.sees("Nothing can be written", after=["ctrl+s"])
    assert not task.started


def open_from_the_deck(terminal, command):
    terminal.expect("Runs")
    terminal.press(":")
    terminal.type(command)
    terminal.expect("1 Model", after=["Enter"])


@needs_tmux
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_maxtext_checkpoint_is_converted_by_keys_alone():
    model = save_reference(LLAMA, "model")
    save_item("theirs/checkpoints/7/items", under("params.params.", maxtext_weights(model)))
    with Tmux() as terminal:
        open_from_the_deck(terminal, "convert")
        terminal.type("theirs")
        terminal.expect("MaxText (Orbax)", "--to hf", after=["Enter", "Enter"])
        terminal.expect("did not finish", "decoder_block=llama2", after=["C-s"])
        terminal.expect("other keys", after=["Escape"])
        terminal.press("Down", "Down", "y", "Down", "Down")
        terminal.type("decoder_block=llama2")
        terminal.expect("Wrote theirs-hf", "The logits agree", after=["Enter", "Enter"])
        terminal.expect("Runs", after=["Enter"])
    np.testing.assert_allclose(logprobs("theirs-hf"), their_logprobs(model), atol=1e-4)


@needs_tmux
@pytest.mark.slow
def test_a_new_architecture_is_brought_up_by_keys_alone():
    model = save_reference(("olmo2", NEW), "model")
    with Tmux() as terminal:
        open_from_the_deck(terminal, "bringup")
        terminal.expect("Hugging Face folder", after=["Enter"])
        terminal.type("model")
        terminal.expect("olmo2 is a new architecture", after=["Enter", "Enter"])
        terminal.expect("[>] fit", after=["C-s"])
        terminal.expect("[x] verify", "4 of 4 match transformers", "Done. To use it", seconds=600)
        terminal.expect("Runs", after=["Enter"])
    np.testing.assert_allclose(logprobs("model", "model_file=olmo2/model.py"), their_logprobs(model), atol=1e-4)
