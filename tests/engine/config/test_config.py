import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from maxdeck.engine.config import maxtext, show
from maxdeck.engine.config.load import load_job, merge_settings
from maxdeck.engine.config.schema import FIELDS
from support import maxdeck, refused, write_sentences

pytestmark = pytest.mark.short
TOKEN = "hf_" + "x1" * 17
OURS = ["use_truncation=false", "data_template_path="]


def shown(*arguments):
    return maxdeck("config", "show", "--json", *arguments).rows()[0]


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("learning_rate", "3e-4", 3e-4),
        ("learning_rate", "1.E-5", 1e-5),
        ("learning_rate", "'0.001'", 1e-3),
        ("steps", "1_000", 1000),
        ("steps", "1e4", 10_000),
        ("steps", "auto", None),
        ("packing", "False", False),
        ("packing", "no", False),
        ("scan_layers", "True", True),
        ("scan_layers", "true", True),
        ("run_name", "007", "007"),
        ("run_name", "1e3", "1e3"),
        ("run_name", "none", "none"),
        ("run_name", "", ""),
        ("remat_policy", "none", "none"),
        ("remat_policy", "None", "none"),
        ("dtype", "BFloat16", "bfloat16"),
        ("attention", "dot_product", "xla"),
        ("max_num_checkpoints_to_keep", "None", -1),
        ("train_data_columns", "['body']", ["body"]),
        ("train_data_columns", '"[body]"', ["body"]),
        ("train_data_columns", "body", ["body"]),
        ("weight_decay_roles", '["matrix", norm]', ["matrix", "norm"]),
        ("weight_decay_roles", "matrix,norm", ["matrix", "norm"]),
        ("per_device_batch_size", ".5", 0.5),
        ("train_data_columns", "[007, none, true]", ["007", "none", "true"]),
        ("new_tokens", "'[INST],[/INST]'", ["[INST]", "[/INST]"]),
        ("new_tokens", '["[A]", "b,c"]', ["[A]", "b,c"]),
        ("lora_module_path", "'[qv]_proj'", ["[qv]_proj"]),
        ("lora_restore_path", "", ""),
    ],
)
def test_values_as_people_type_them(key, typed, expected):
    Path("job.yml").write_text(f"{key}: {typed}\n")
    assert shown("job.yml")[key] == shown("base.yml", f"{key}={typed}")[key] == expected
    Path("grouped.yml").write_text(f"student_overrides:\n  {key}: {typed}\n")
    assert shown("grouped.yml")[key] == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"use_rl": True, "dataset_name": "a/b"}, {"hf_path": "a/b"}),
        ({"use_rl": True, "dataset_name": "a/b", "eval_dataset_name": "null"}, {"eval_dataset_path": ""}),
        ({"num_test_batches": 0, "eval_interval": 5}, {"eval_interval": -1}),
        ({"rollout_tensor_parallelism": -1}, {"rollout_tensor_parallelism": None}),
        ({"enable_mllog": False}, {"enable_mlperf_logging": False}),
        ({"ici_context_usp_ulysses_parallelism": 1, "ici_sequence_parallelism": 2}, {"ici_sequence_parallelism": 2}),
        ({"dataset_path": "mine", "grain_train_files": None}, {"dataset_path": "mine"}),
        ({"run_name": 7, "learning_rate": 1 / 3}, {"run_name": "7", "learning_rate": 1 / 3}),
    ],
)
def test_values_from_python_mean_what_they_do_when_typed(keys, expected):
    from_file = {"enable_mlperf_logging": "true"}
    settings = merge_settings(from_file, keys).flat()
    assert settings == merge_settings(from_file, {name: str(value) for name, value in keys.items()}).flat()
    assert {name: settings[name] for name in expected} == expected


def test_a_rank_of_zero_is_unset_only_in_a_file():
    Path("theirs.yml").write_text("lora:\n  lora_rank: 0\n  lora_alpha: 0.0\n")
    assert shown("theirs.yml") == shown("base.yml")
    assert merge_settings({}, {"lora_rank": 0}).lora.lora_rank == 16
    assert "lora_rank=0" in refused("config", "show", "lora_rank=0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    Path("job.yaml").write_bytes("# für mich\r\nsteps: 7\r\nprompt: é  # why\r\n".encode(encoding))
    assert (shown("job.yaml")["steps"], shown("job.yaml")["prompt"]) == (7, "é")


def test_later_wins():
    Path("parent.yml").write_text("base_config: base.yml\nsteps: 1\nadam_b1: 0.5\nadam_b2: 0.5\nbase_emb_dim: 64\n")
    Path("child.yml").write_text("base_config: parent.yml\nadam_b1: 0.6\nsteps: 2\nmodel_name: llama3.1-8b-Instruct\n")
    result = maxdeck("config", "show", "--json", "child.yml", "steps=3", "steps=4", "base_num_decoder_layers=2")
    config = result.rows()[0]
    assert [config[key] for key in ("adam_b2", "adam_b1", "steps")] == [0.5, 0.6, 4]
    assert (config["base_emb_dim"], config["architecture"]["num_hidden_layers"]) == (4096, 2)
    assert config["architecture"]["rope_scaling"]["factor"] == 8
    assert "CONFIG's base_emb_dim" in result.err


def test_the_command_line_wins_over_a_resolved_file():
    Path("lr=1.yml").write_text(maxdeck("config", "show", "model_name=gpt2", "global_batch_size=4").out)
    config = shown("lr=1.yml", "per_device_batch_size=16", "model_name=qwen3-0.6b")
    assert (config["global_batch_size"], config["base_emb_dim"], config["decoder_block"]) == (None, 1024, "qwen3")
    Path("edited.yml").write_text(Path("lr=1.yml").read_text().replace("model_name: gpt2", "model_name: gpt2-xl"))
    assert "architecture sets the shape" in maxdeck("config", "show", "edited.yml").err


def test_dots_reach_the_architecture():
    architecture = shown("model_name=llama3.2-1b", "architecture.rope_scaling.factor=1e1")["architecture"]
    assert architecture["rope_scaling"]["factor"] == 10 and architecture["rope_scaling"]["rope_type"] == "llama3"


@pytest.mark.parametrize("model", ["llama3.2-1b", "gpt3-52k", "qwen3-4B-Base"])
def test_what_show_prints_loads_again(model):
    arguments = [f"model_name={model}", "run_name=null", "prompt=a: #b", "vocab_size=512"]
    Path("again.yml").write_text(maxdeck("config", "show", *arguments).out)
    assert shown("again.yml") == shown(*arguments)


def test_all_errors_come_at_once():
    err = refused(
        *("train", "base.yml", "learning_rate=fast", "lerning_rate=1", "steps=0", "num_experts=8", "dtype=fp8"),
        *("dataset_path=absent.txt", "base_num_kv_heads=5", "simulate_devices=8", "ici_tensor_parallelism=3"),
        *("base_output_directory=ftp://bucket", "run_name=../up", "adam_eps=nan"),
    )
    for expected in [
        *("learning_rate=fast", "Did you mean learning_rate?", "steps=0", "num_experts=8", "'float32' or 'bfloat16'"),
        *(
            "absent.txt",
            "base_num_kv_heads=5",
            "does not fit 8",
            "neither a local path",
            "run_name=../up",
            "adam_eps=nan",
        ),
    ]:
        assert expected in err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: [1\nadam_b1: 2\n", "line 2"),
        ("steps:5\n", "a space after each colon"),
        ("a:\n\tb: 1\n", "not tabs"),
        ("base_config: job.yml\n", "its own base_config"),
        ("steps: !!python/object/apply:os.getpid []\n", "steps=[]"),
        ("steps: &a [*a]\n", "aliases"),
        ("steps: " + "[" * 20_000, "nests too deeply"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "aliases"),
    ],
    ids=range(8),
)
def test_bad_files(text, message):
    Path("job.yml").write_text(text)
    assert message in refused("config", "show", "job.yml")


def test_maxtext_keys():
    harmless = [
        "enable_nnx=True",
        "skip_jax_distributed_system=True",
        "num_experts=1",
        "quantization=",
        "hf_access_token=",
    ]
    result = maxdeck("config", "show", "src/maxtext/configs/base.yml", "dcn_data_parallelism=1", *harmless)
    assert "stands in for it" in result.err and "no effect here: enable_nnx" in result.err
    assert "use_audio_in_video" in refused("config", "show", "use_audio_in_video=true")
    assert "has no towers" in refused("config", "show", "use_multimodal=true")
    assert "use_qk_norm=true" in refused("config", "show", "model_name=llama2-7b", "use_qk_norm=true")
    assert shown("model_name=qwen3-8b", "use_qk_norm=true")["decoder_block"] == "qwen3"
    assert shown("grain_train_files=a/*.parquet")["dataset_path"] == "a/*.parquet"
    assert not maxtext.known_keys() & FIELDS.keys()


def test_a_whole_copy_of_maxtexts_defaults_is_accepted():
    Path("theirs.yml").write_text(yaml.safe_dump(maxtext.table()["not_built"] | maxtext.table()["defaults"]))
    result = maxdeck("config", "show", "--json", "theirs.yml")
    assert result.rows()[0]["base_mlp_dim"] == 7168
    named = [line.split()[1].partition("=")[0] for line in result.err.splitlines()]
    assert sorted(named) == ["data_template_path", "use_truncation"]
    assert "is not followed" not in maxdeck("config", "show", "theirs.yml", *OURS).err


def test_each_of_maxtexts_keys_is_treated_as_explain_says():
    table = maxtext.table()
    assert not maxtext.without_effect().keys() & table["not_built"].keys()
    assert {name for names in table["instead"].values() for name in names} <= table["not_built"].keys()
    by_status = {"honoured": [], "no_effect": [], "refused": []}
    for name in maxtext.known_keys():
        by_status[show.explain(name)["status"]].append(name)
    assert shown("base.yml", *(f"{name}=77" for name in by_status["no_effect"])) == shown("base.yml")
    errors = refused("config", "show", "base.yml", *(f"{name}=77" for name in by_status["refused"])).splitlines()
    assert {line.split()[1] for line in errors} == {f"{name}=77" for name in by_status["refused"]}
    assert set(by_status["honoured"]) == {*maxtext.RENAMED_KEYS, *table["shape_keys"]}


@pytest.mark.parametrize("job", ["sft", "dpo", "distillation", "rl"])
def test_maxtexts_defaults_for_a_job_load_and_differ_from_ours(job):
    theirs = maxtext.table()["job_defaults"][job]
    Path("theirs.yml").write_text(yaml.safe_dump({"base_config": f"{job}.yml", "student_overrides": theirs}))
    assert shown("theirs.yml")["hf_path"] in (theirs.get("hf_path"), theirs.get("dataset_name"))
    ours = shown(job)
    for name, value in theirs.items():
        both = show.explain(name)["job_defaults"][f"{job}.yml"]
        assert both == {"default": ours[name], "maxtext_default": value} and ours[name] != value


RL_DATA = "dataset_name: a/b\neval_dataset_name: a/b\nhf_subset: main\neval_split: test\nnum_test_batches: 5\n"
SFT_DATA = "dataset_type: hf\nhf_path: a/b\ntrain_split: train_sft\nhf_eval_split: test_sft\n"


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        (RL_DATA, "", "hf_path=a/b hf_name=main eval_split=test eval_steps=5"),
        (RL_DATA, "dataset_path=mine num_test_batches=0", "dataset_path=mine eval_interval=-1"),
        (RL_DATA, "dataset_path=mine eval_split=test", "dataset_path=mine eval_split=test eval_steps=5"),
        (RL_DATA.replace(": test", ": dev"), "dataset_path=mine", "dataset_path=mine eval_split=dev eval_steps=5"),
        (
            RL_DATA,
            "dataset_name=c/d",
            "hf_path=c/d hf_name=main eval_dataset_path=hf://datasets/a/b eval_split=test eval_steps=5",
        ),
        ("", "use_rl=true dataset_name=a/b", "use_rl=true hf_path=a/b"),
        (SFT_DATA, "dataset_type=grain grain_train_files=mine", "dataset_type=grain dataset_path=mine"),
        (SFT_DATA, "dataset_type=grain", "dataset_type=grain hf_path=a/b train_split=train_sft hf_eval_split=test_sft"),
        ("enable_mllog: false\nenable_mlperf_logging: true\n", "", "enable_mlperf_logging=true"),
    ],
    ids=range(9),
)
def test_data_is_named_as_in_maxtext(text, keys, expected):
    Path("theirs.yml").write_text(text)
    assert shown("theirs.yml", *keys.split()) == shown("base.yml", *expected.split())


def test_a_students_shape_wins_over_its_preset():
    Path("post_train").mkdir()
    Path("post_train/a.yml").write_text("base_mlp_dim: 8\nstudent_overrides: {model_name: qwen3-0.6b, head_dim: 32}\n")
    Path("post_train/b.yml").write_text("base_config: post_train/a.yml\nstudent_overrides: {base_num_kv_heads: 2}\n")
    config = shown("post_train/b.yml")
    assert [config[key] for key in ("head_dim", "base_num_kv_heads", "base_mlp_dim")] == [32, 2, 3072]


def test_a_job_that_maxtext_would_start_from_the_hub_does_not_start_from_random_weights():
    keys = ["model_name=qwen3-0.6b", "convert_checkpoint_if_possible=true"]
    assert "in load_parameters_path" in refused("config", "show", *keys)
    assert shown(*keys, "load_parameters_path=weights")["load_parameters_path"] == "weights"


def test_explain_and_diff():
    assert 'MaxText\'s default: "full"' in maxdeck("config", "explain", "remat_policy").out
    assert "in rl.yml: 0.0; in MaxText's: 0.08" in maxdeck("config", "explain", "rl.grpo_beta").out
    assert "status: no effect" in maxdeck("config", "explain", "pure_nnx").out
    assert maxdeck("config", "explain", "adamw_mask", "--json").rows()[0]["status"] == "refused"
    assert "not supported" in maxdeck("config", "explain", "use_audio_in_video").out
    assert "n_routed_experts" in maxdeck("config", "explain", "num_experts").out
    assert "Did you mean steps?" in refused("config", "explain", "stepz")
    (found,) = maxdeck("config", "diff", "base", "steps=1", "base", "steps=2", "vocab_size=9", "--json").rows()
    assert set(found) == {"steps", "vocab_size", "architecture.vocab_size"} and found["steps"] == {
        "before": 1,
        "after": 2,
    }


def test_tokens_are_never_shown_or_stored():
    assert TOKEN not in maxdeck("config", "show", f"hf_access_token={TOKEN}").out
    assert TOKEN not in refused("train", f"hf_acess_token={TOKEN}", f"steps={TOKEN}")
    assert TOKEN not in refused("train", "hf_access_token=", TOKEN)
    arguments = ["model_name=gpt3-52k", f"dataset_path={write_sentences()}", "tokenizer_path=bytes", "steps=1"]
    maxdeck("train", *arguments, "max_target_length=8", "global_batch_size=1", f"hf_access_token={TOKEN}")
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert len(files) > 5 and not any(TOKEN.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--help"], 0),
        (["train", "--help"], 0),
        (["train", "learning_rate=fast"], 2),
        (["train", "hardware=tpu"], 2),
        (["train", "model_name=llama2-7b", "dataset_path=absent.txt"], 2),
        (["generate", "absent", "--prompt", "a"], 2),
        (["config", "show"], 0),
        (["models"], 0),
        (["runs", "list"], 0),
    ],
)
def test_quick_commands_import_nothing_heavy(arguments, code):
    script = (
        f"import sys, json; from maxdeck.cli.main import run; print(json.dumps([run({arguments}), list(sys.modules)]))"
    )
    output = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout
    found, modules = json.loads(output.splitlines()[-1])
    assert found == code
    assert not {"jax", "transformers", "textual", "orbax", "grain", "flax", "numpy"} & set(modules)


@pytest.mark.parametrize(
    "text",
    ["steps: 5\nsteps: 6", "architecture: {vocab_size: 9, vocab_size: 8}", "lora_rank: 4\nlora: {lora_rank: 8}"],
)
def test_a_repeated_key_is_refused(text):
    Path("job.yml").write_text(text)
    assert " twice" in refused("config", "show", "job.yml")


def test_secrets_leave_the_command_line_and_still_arrive():
    program = """
import json, sys, psutil
from maxdeck.cli.hidden_arguments import hide_secrets
print(json.dumps([hide_secrets(sys.argv[1:]), psutil.Process().cmdline()[3:]]))
"""
    typed = ["steps=1", f"teacher_overrides.hf_access_token={TOKEN}", "--api-key", "one", "--api-key=two"]
    received, shown_by_ps = json.loads(subprocess.check_output([sys.executable, "-c", program, *typed]))
    assert received == typed
    assert shown_by_ps == ["steps=1", "teacher_overrides.hf_access_token=***", "--api-key", "***", "--api-key=***"]


def test_post_training_starts_from_the_weights_of_the_model_that_model_name_names():
    def start(template, *keys):
        return shown(template, "model_name=model", *keys)["load_parameters_path"]

    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(shown("model_name=gpt2")["architecture"]))
    assert start("sft") == ""
    Path("model/model.safetensors").touch()
    teacher = "teacher_overrides.load_parameters_path=model"
    assert start("sft") == start("dpo") == start("rl") == start("base", "enable_lora=true") == "model"
    assert start("distillation", teacher) == "model"
    assert start("base") == start("sft", "load_parameters_path=none") == ""
    assert start("distillation", teacher, "base_num_decoder_layers=2") == ""


@pytest.mark.parametrize(
    ("command", "text", "keys", "rate"),
    [
        ("dpo", "", [], 1e-6),
        ("sft", "", [], 2e-5),
        ("rl", "", [], 3e-6),
        ("distill", "offline_data_dir: logits", [], 2e-4),
        ("dpo", "learning_rate: 5e-7", [], 5e-7),
        ("dpo", "", ["learning_rate=4e-7"], 4e-7),
        ("dpo", "base_config: base.yml", [], 3e-5),
    ],
)
def test_a_file_without_a_base_gets_its_commands_own_defaults(command, text, keys, rate, monkeypatch):
    jobs = []
    monkeypatch.setattr("maxdeck.cli.post_training.train", lambda arguments, *_: jobs.append(load_job(arguments)))
    Path("mine.yml").write_text(f"dataset_path: rows.jsonl\n{text}")
    maxdeck(command, "mine.yml", *keys)
    (config,) = jobs
    assert (config.kind.name, config.optimizer.learning_rate) == (command, rate)
