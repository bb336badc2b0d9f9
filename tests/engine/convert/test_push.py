"""Pushing to a mock of the Hugging Face hub through its real client, and the model card that goes along."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from references import save_chat_model, their_logprobs

from hub_server import WritableHub, model_hub
from maxdeck.engine.checkpoints.export.peft import PeftExport
from maxdeck.engine.formats.native import RECORD_FILE, read_record, seal_record
from maxdeck.engine.runs.events import history
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.scores import write_scores
from maxdeck.engine.text import figure
from pseudo_terminal import Terminal
from support import PROGRAM, contents, in_a_process, logprobs, maxdeck, refused, write_jsonl

NAME, DST = "me/model", "hf://me/model"
DATA = "a|b `c` <img src=x> **d**.jsonl"
JOB = ("global_batch_size=8", "max_target_length=48", "learning_rate=1e-2", "dtype=float32", "eval_steps=1")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base, and a LoRA run of SFT that read it from the hub, as pub/base."""
    folder = tmp_path_factory.mktemp("made")
    save_chat_model(folder / "base", num_hidden_layers=1)
    data = write_jsonl(folder / DATA, ({"prompt": f"{n}?", "completion": "Yes"} for n in range(40)))
    keys = [f"dataset_path={data}", f"eval_dataset_path={data}", f"base_output_directory={folder}", "run_name=sft"]
    keys += ["steps=3", "checkpoint_period=1", "eval_interval=1", f"hf_access_token={WritableHub.WRITE}"]
    with model_hub(folder / "home", WritableHub(folder / "hub")) as hub:
        hub.store("pub/base", contents(folder / "base"), private=False)
        maxdeck("sft", "load_parameters_path=pub/base", "enable_lora=true", "lora_rank=2", *JOB, *keys)
    write_scores(RunFolder(folder / "sft"), 2, {}, {"my|task/acc": 0.625})
    return folder


@pytest.fixture(autouse=True)
def hub(made, in_a_scratch_folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WritableHub.WRITE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It remembers the hub's address.
    with model_hub(hub=WritableHub("hub")) as hub:
        hub.store("pub/base", contents(made / "base"), private=False)
        yield hub


def card(hub):
    return hub.files(NAME)["README.md"].decode()


def loaded_as_the_card_says(hub):
    variables = {}
    exec(re.search(r"```python\n(.*?)```", card(hub), re.DOTALL)[1], variables)
    return variables


def assert_holds_nothing_private(hub, made):
    for name, content in hub.files(NAME).items():
        assert str(made.parent).encode() not in content, name
    for name, content in (contents(".") | contents(made)).items():
        assert WritableHub.WRITE.encode() not in content, name


def test_a_run_loads_in_transformers_and_its_card_describes_it(hub, made, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    flags = ("--to", "hf", "--merge-lora", "--max-shard-size", "40KB", "--json", f"hf_access_token={hub.WRITE}")
    result = maxdeck("convert", made / "sft", DST, *flags)
    assert hub.WRITE not in result.out + result.err
    assert hub.private[NAME] and result.rows()[0]["commit"] == hub.branches[NAME, "main"]
    assert hub.requests["commit"] == 1 and hub.requests["lfs"] > 1 and not contents("cache")
    monkeypatch.setenv("HF_TOKEN", hub.WRITE)
    loaded = loaded_as_the_card_says(hub)
    np.testing.assert_allclose(their_logprobs(loaded["model"]), logprobs(made / "sft"), atol=1e-4)
    assert loaded["tokenizer"].chat_template
    assert_holds_nothing_private(hub, made)
    assert hub.metadata(NAME) == {
        **{"library_name": "transformers", "pipeline_tag": "text-generation", "base_model": "pub/base"},
        **{"base_model_relation": "finetune", "tags": ["maxdeck", "conversational", "sft"]},
    }
    page = MarkdownIt("commonmark").enable("table").render(card(hub).split("---\n", 2)[2]).replace("\n", "")
    assert "<code>a|b `c` &lt;img src=x&gt; **d**.jsonl</code>" in page and "<img" not in page
    assert "<td><code>my|task/acc</code></td><td>3</td><td>0.625</td>" in page
    assert "SFT, 3 steps" in page and "| `lora_rank` | `2` |" in card(hub) and hub.branches["pub/base", "main"] in page
    steps, evaluations = history(made / "sft/events")
    assert f"| `train/loss` | 3 | {figure(steps[2]['loss'])} |" in card(hub)
    assert re.findall(r"`eval/loss` \| (\d) \| (\S+)", card(hub)) == [
        (str(n), figure(evaluations[n]["loss"])) for n in (0, 3)
    ]


def test_an_adapter_loads_in_peft_and_an_earlier_checkpoint_has_its_own_results(hub, made):
    pytest.importorskip("peft")
    checkpoint = made / "sft/checkpoints/1"
    maxdeck("convert", checkpoint, DST, "--to", "peft", "--public")
    assert not hub.private[NAME]
    ours = logprobs(checkpoint)
    np.testing.assert_allclose(their_logprobs(loaded_as_the_card_says(hub)["model"]), ours, atol=1e-4)
    assert np.abs(ours - their_logprobs(made / "base")).max() > 0.01
    metadata = hub.metadata(NAME)
    assert [metadata[key] for key in ("library_name", "base_model", "base_model_relation")] == [
        *("peft", "pub/base", "adapter")
    ]
    assert re.findall(r"`(\S+/(?:loss|acc))` \| (\d)", card(hub)) == [
        *(("train/loss", "2"), ("eval/loss", "0"), ("eval/loss", "2"))
    ]


def test_local_paths_stay_local(hub, made):
    base = shutil.copytree(made / "base", Path("base").resolve())
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"name_or_path": str(base)}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    maxdeck("convert", base, DST, "--to", "hf")
    assert "base_model" not in hub.metadata(NAME) and "**Converted from:** `base`" in card(hub)
    assert_holds_nothing_private(hub, made)
    result = maxdeck("convert", made / "sft", DST, "--to", "peft", f"adapter_base_path={base}", "--force")
    assert "base is not on the hub" in result.err and "base_model" not in hub.metadata(NAME)
    assert "PeftModel.from_pretrained(base" in card(hub)
    assert_holds_nothing_private(hub, made)


def test_a_gguf_file_is_a_quantization_of_a_hub_model_and_a_fine_tune_of_a_runs_base(hub, made):
    pytest.importorskip("gguf")
    maxdeck("convert", "pub/base", DST, "--to", "gguf", "--dtype", "q8_0")
    maxdeck("convert", "pub/base", "model-Q8_0.gguf", "--to", "gguf", "--dtype", "q8_0")
    for name in ("model-Q8_0.gguf", "model-Q8_0.Modelfile"):
        assert hub.files(NAME)[name] == Path(name).read_bytes() and name in card(hub)
    assert hub.metadata(NAME)["base_model_relation"] == "quantized" and "gguf" in hub.metadata(NAME)["tags"]
    maxdeck("convert", made / "sft", DST, "--to", "gguf", "--merge-lora", "--force")
    assert hub.files(NAME).keys() == {".gitattributes", "README.md", "model.gguf", "model.Modelfile"}
    assert hub.metadata(NAME)["base_model_relation"] == "finetune"


def test_an_average_claims_no_results(hub, made):
    maxdeck("convert", made / "sft", DST, "--to", "hf", "--merge-lora", "--average-last", 2)
    assert "`sft, checkpoint 2`, `sft, checkpoint 1`" in card(hub) and "## Results" not in card(hub)


def test_a_reward_model_is_a_classifier(hub, made, monkeypatch):
    config = {"architectures": ["LlamaForSequenceClassification"]}
    monkeypatch.setattr("maxdeck.engine.checkpoints.export.huggingface._config", lambda export: config)
    maxdeck("convert", made / "base", DST, "--to", "hf")
    assert hub.metadata(NAME)["pipeline_tag"] == "text-classification"
    assert "AutoModelForSequenceClassification.from_pretrained" in card(hub)


def test_a_reward_models_adapter_is_a_classifier(hub, made, monkeypatch):
    settings = PeftExport._settings
    monkeypatch.setattr(PeftExport, "_settings", lambda self: settings(self) | {"task_type": "SEQ_CLS"})
    maxdeck("convert", made / "sft", DST, "--to", "peft")
    assert hub.metadata(NAME)["pipeline_tag"] == "text-classification"
    assert "AutoPeftModelForSequenceClassification.from_pretrained" in card(hub)


@pytest.mark.parametrize(
    ("keys", "listed", "on_hub"),
    [
        ({"hf_path": "pub/set@v1"}, "`pub/set`", "pub/set"),
        ({"dataset_path": "hf://datasets/pub/web/*.parquet,0.7;/home/me/code/,0.3"}, "`pub/web`, `code`", "pub/web"),
    ],
)
def test_data_sets_on_the_hub_are_in_the_metadata(hub, made, keys, listed, on_hub):
    checkpoint = shutil.copytree(made / "sft/checkpoints/2", Path("copy"))
    record = read_record(checkpoint)
    (checkpoint / RECORD_FILE).write_bytes(seal_record(record | {"config": record["config"] | keys}))
    maxdeck("convert", checkpoint, DST, "--to", "peft")
    assert f"**Data:** {listed}\n" in card(hub) and hub.metadata(NAME)["datasets"] == [on_hub]


def test_what_is_refused_before_the_conversion(hub, made, monkeypatch):
    monkeypatch.setattr("maxdeck.engine.convert.convert.Conversion.write", lambda *_, **__: pytest.fail("converted"))
    hub.store("me/open", {}, private=False)
    hub.store("me/empty", {})
    hub.store("me/taken", {"model.safetensors": b"mine"})
    hub.store("me/described", {"README.md": b"mine"})
    before = dict(hub.branches)
    for arguments, message in [
        (("hf://model",), "OWNER/NAME"),
        (("hf://me/model@v1",), "no file or revision"),
        (("hf://me/a b",), "not a valid name"),
        (("out", "--public"), "--public goes with"),
        ((DST, "--to", "maxtext"), "cannot be pushed"),
        ((DST, f"hf_access_token={hub.READ}"), "read-only"),
        ((DST, "hf_access_token=expired"), "does not accept the token"),
        ((DST, "hf_access_token=naïve"), "no token has"),
        ((DST, f"hf_access_token={hub.NARROW}"), "403: You don't have the rights"),
        (("hf://me/empty", f"hf_access_token={hub.NARROW}"), "403: You don't have the rights"),
        (("hf://other/model",), "under this namespace"),
        (("hf://me/open", "--force"), "Add --public"),
        (("hf://me/empty", "--public", "--force"), "never changes that"),
        (("hf://me/taken",), "already has model.safetensors"),
        (("hf://me/described",), "already has README.md"),
    ]:
        assert message in refused("convert", made / "base", "--to", "hf", *arguments), arguments
    assert "is a source" in refused("convert", made / "sft", "hf://pub/base", "--to", "peft", "--public", "--force")
    push = ("convert", made / "base", DST, "--to", "hf")
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda path: shutil._ntuple_diskusage(9, 0, 9))
        assert "XDG_CACHE_HOME" in refused(*push)
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hugging Face token" in refused(*push)
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert "Unset HF_HUB_OFFLINE" in refused(*push)
    assert hub.branches == before


def test_force_removes_the_earlier_model_and_nothing_else(hub, made):
    stale = ("model.safetensors", "model-00009-of-00009.safetensors", "adapter_config.json", "pytorch_model.bin")
    stale += ("added_tokens.json", "additional_chat_templates/tool_use.jinja")
    kept = ("LICENSE.txt", "train.py", "results.json", "old/model.safetensors")
    earlier_card = b"---\nlicense: mit\nextra_gated_prompt: Ask.\nlibrary_name: peft\ndatasets: [old/set]\n---\n"
    hub.store(NAME, dict.fromkeys(stale + kept, b"{}") | {"README.md": earlier_card})
    result = maxdeck("convert", made / "base", DST, "--to", "hf", "--max-shard-size", "40KB", "--force")
    assert "pytorch_model.bin" in result.err and f"private repository {hub.address}/{NAME}" in result.out
    assert hub.files(NAME).keys() & {*stale, *kept} == {*kept}
    metadata = hub.metadata(NAME)
    assert metadata["license"] == "mit" and metadata["extra_gated_prompt"] == "Ask." and "datasets" not in metadata
    np.testing.assert_allclose(their_logprobs(NAME), their_logprobs(made / "base"), atol=1e-6)


@pytest.mark.parametrize("failing", ["lfs", "commit"])
def test_a_failed_upload_loses_nothing(hub, made, failing):
    earlier = {"model-00001-of-00009.safetensors": b"mine"}
    hub.store(NAME, earlier)
    hub.fault = lambda kind, request: kind == failing and (400, {"X-Error-Message": f"No, {hub.WRITE}"})
    push = ("convert", made / "base", DST, "--to", "hf", "--force")
    result = maxdeck(*push, "--debug", code=1)
    assert "400: No, ***" in result.err and hub.signature not in result.err and hub.files(NAME) == earlier
    kept = contents(re.search(r"kept in (\S+)", result.err.splitlines()[-1])[1])
    hub.fault = lambda kind, request: None
    maxdeck(*push)
    assert hub.files(NAME) == kept and [*hub.uploads.values()] == [1] and not contents("cache")


@pytest.mark.parametrize(
    ("moment", "private", "message"), [("preupload", False, "is public"), ("batch", True, "A commit has happened")]
)
def test_a_repository_that_changes_meanwhile_is_left_alone(hub, made, moment, private, message):
    def change(kind, request):
        if kind == moment:
            hub.store(NAME, {"model.safetensors": b"theirs"}, private)

    hub.fault = change
    assert message in maxdeck("convert", made / "base", DST, "--to", "hf", "--force", code=1).err
    assert hub.files(NAME) == {"model.safetensors": b"theirs"}


def test_a_file_that_the_hub_ignores_is_reported(hub, made):
    hub.ignored.add("model.safetensors")
    assert "left model.safetensors out" in maxdeck("convert", made / "base", DST, "--to", "hf", code=1).err


def test_the_wizard_takes_a_format_that_the_hub_does(hub, made):
    result = maxdeck("convert", made / "base", DST, "--yes", "--public", f"hf_access_token={hub.WRITE}")
    assert f"{DST} --to hf --public --force" in result.out and hub.WRITE not in result.out


@pytest.mark.slow
def test_the_wizard_takes_a_typed_repository_and_says_who_will_see_it(hub, made):
    with Terminal(*PROGRAM, "convert", made / "base", "--to", "gguf", size=(160, 40), **hub.variables) as terminal:
        for question, answer in [("q8_0", "\x1b[A"), ("Into which", DST), (f"private repository {NAME}?", "")]:
            terminal.expect(question)
            terminal.type(f"{answer}\r")
        assert terminal.exit_code() == 0
    assert "model-Q8_0.gguf" in hub.files(NAME)


@pytest.mark.slow
def test_a_second_stage_names_the_first_ones_base_and_its_own_settings(hub, made):
    pairs = write_jsonl("pairs.jsonl", ({"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(40)))
    keys = (f"load_parameters_path={made / 'sft'}", f"dataset_path={pairs}", "dpo_beta=0.3", "steps=1", "run_name=dpo")
    maxdeck("dpo", *keys, *JOB)
    environment = os.environ | hub.variables | {"HF_DEBUG": "1"}  # The client then logs each request.
    result = in_a_process("convert", "dpo", DST, "--to", "hf", "--verify", env=environment)
    assert "preupload" in result.err and hub.WRITE not in result.out + result.err and "logits agree" in result.out
    assert hub.metadata(NAME)["base_model"] == "pub/base" and "`sft, checkpoint 2`, which is based on" in card(hub)
    assert "| `dpo_beta` | `0.3` |" in card(hub) and "`train/margin`" in card(hub)
    np.testing.assert_allclose(their_logprobs(NAME), logprobs("dpo"), atol=1e-4)
    assert_holds_nothing_private(hub, made)


@pytest.mark.slow
def test_an_rl_card_has_rewards_and_no_free_text(hub):
    rows = write_jsonl("questions.jsonl", ({"question": f"{n} + 1?", "answer": n + 1} for n in range(40)))
    keys = ("steps=1", "batch_size=1", "max_target_length=72", "max_prefill_predict_length=64", "eval_steps=1")
    maxdeck("rl", "load_parameters_path=pub/base", f"dataset_path={rows}", "system_prompt=Hush", "run_name=rl", *keys)
    maxdeck("convert", "rl", DST, "--to", "hf")
    assert "`train/reward`" in card(hub) and "`eval/reward`" in card(hub)
    assert "/loss" not in card(hub) and "Hush" not in card(hub)


@pytest.mark.slow
def test_a_multimodal_model_and_a_video_model_load_as_their_cards_say(hub):
    from media_models import save_media_model
    from video_support import write_tiny

    save_media_model("qwen3_vl", "seeing")
    maxdeck("convert", "seeing", DST, "--to", "hf", "use_multimodal=true")
    assert hub.metadata(NAME)["pipeline_tag"] == "image-text-to-text"
    assert loaded_as_the_card_says(hub)["processor"].image_processor
    write_tiny("video")
    maxdeck("convert", "video", DST, "--to", "hf", "--force")
    assert hub.metadata(NAME)["library_name"] == "diffusers" and "config.json" not in hub.files(NAME)
    assert "DiffusionPipeline" in card(hub) and "transformer/config.json" in hub.files(NAME)
