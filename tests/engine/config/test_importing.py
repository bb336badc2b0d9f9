"""`maxdeck config import`, and the hints for other trainers' keys."""

import json
import re
from pathlib import Path

import pytest
import yaml

from maxdeck.engine.config.importing.table import table
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.data.chat.row_template import RowTemplate
from support import maxdeck, refused, write_jsonl

TRL = "model_name_or_path: org/model\ndataset_name: org/rows\n"
AXOLOTL = "base_model: org/model\nlearning_rate: 2e-4\ndatasets: [{path: rows.jsonl, type: chat_template}]\n"
FACTORY = "model_name_or_path: org/model\ndo_train: true\ndataset: mine\n"


def imported(text, *options, name="theirs.yaml"):
    """Returns the settings, and the findings by name."""
    Path(name).write_text(text)
    (result,) = maxdeck("config", "import", name, "--json", *options).rows()
    return result["settings"], {each["name"]: each for each in result["findings"]}


def warned(findings):
    return {name for name, each in findings.items() if each["changes_result"]}


def dataset_info(**entries):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(entries))


def test_the_table_names_only_keys_that_exist():
    copies = [*table()["copied"].values(), *table()["copied_for_lora"].values(), *table()["computed"].values()]
    keys = {key for each in copies for key in ([each] if isinstance(each, str) else each.values()) if key}
    keys |= {key for values in table()["choices"].values() for each in values.values() for key in each}
    assert {re.split("[=.]", key)[0] for key in keys} - FIELDS.keys() == {"not_built"}


def test_each_tools_defaults_carry_over():
    dataset_info(mine={"file_name": "mine.json"})
    names = "learning_rate lr_schedule_type num_epoch per_device_batch_size max_target_length lora_rank lora_dropout"
    cases = [
        (TRL + "use_peft: true\npacking: false", [2e-5, "linear", 3, 8, 1024, 16, 0.05]),
        (TRL + "use_peft: true\ndesirable_weight: 1", [1e-6, "linear", 3, 8, 1024, 16, 0]),
        (AXOLOTL + "adapter: lora\nlora_r: 4", [2e-4, "cosine", 1, 1, 512, 4, 0]),
        (FACTORY, [5e-5, "linear", 3, 8, 2048, 8, 0]),
    ]
    for text, expected in cases:
        settings, _ = imported(text)
        assert [settings[name] for name in names.split()] == expected
        assert (settings["adam_b2"], settings["adam_weight_decay"], settings["eval_interval"]) == (0.999, 0, -1)


@pytest.mark.parametrize(
    ("text", "expected", "warnings"),
    [
        ("max_steps: 50\nwarmup_ratio: 0.05\nnum_epochs: 2", {"steps": 50, "warmup_steps": 2, "num_epoch": None}, ""),
        ("max_steps: 9000", {"warmup_steps": 100}, ""),
        ("lr_scheduler: constant\nwarmup_steps: 9", {"warmup_steps": 0}, ""),
        (
            "num_epochs: 0.5\ncosine_min_lr_ratio: 0.2",
            {"num_epoch": 1, "learning_rate_final_fraction": 0.2},
            "num_epochs",
        ),
        ("micro_batch_size: 2\nbatch_size: 8", {"per_device_batch_size": 2, "gradient_accumulation_steps": 4}, ""),
        ("context_parallel_size: 2", {"per_device_batch_size": 0.5, "ici_context_parallelism": 2}, ""),
        (
            "val_set_size: 0.1\neval_steps: 20",
            {"eval_holdout_fraction": 0.1, "eval_interval": 20, "eval_steps": None},
            "",
        ),
        ("rl: orpo\norpo_alpha: 0.3", {"dpo_algo": "orpo", "orpo_lambda": 0.3, "dpo_beta": None, "packing": None}, ""),
        ("rl: simpo\nrl_beta: 2", {"dpo_beta": 2, "dpo_sft_weight": 1}, ""),
        ("bf16: false\nfp16: true\noptimizer: adamw_torch_8bit", {"dtype": "bfloat16"}, "fp16 optimizer"),
        ("adapter: qlora\nload_in_4bit: true\nlora_target_linear: true", {"weight_quantization": "nf4"}, ""),
        ("neftune_noise_alpha: 5\ngroup_by_length: false\nnew_idea: 1", {}, "neftune_noise_alpha new_idea"),
        ("special_tokens: {pad_token: a, eos_token: b}", {}, "special_tokens.eos_token"),
        ("plugins: [a.LigerPlugin, a.Mine]\nchat_template: chatml", {"chat_template": None}, "plugins chat_template"),
        (
            "unfrozen_parameters: ['^lm_head.weight$', 'model.layers.[2-3].mlp', odd]",
            {"trainable_parameters_mask": [r"^unembed\.", r"^layers\.([2-3])\.(mlp|experts)\."]},
            "unfrozen_parameters",
        ),
        (
            "rl: grpo\nmicro_batch_size: 8\ntrl: {num_generations: 4, reward_funcs: [mine.brevity], beta: 0.01}",
            {"batch_size": 2, "grpo_beta": 0.01, "reward_functions_path": "mine.py", "loss_agg_mode": "token-mean"},
            "max_prompt_len micro_batch_size",
        ),
    ],
)
def test_axolotls_settings(text, expected, warnings):
    settings, findings = imported(AXOLOTL + text)
    assert {name: settings.get(name) for name in expected} == expected
    assert warned(findings) == {*warnings.split()}
    assert {name.partition(".")[0] for name in findings} >= yaml.safe_load(text).keys()


def test_axolotls_data_sets():
    def with_data(*entries):
        return imported(yaml.safe_dump({"base_model": "org/model", "datasets": [*entries]}))

    def texts(settings, row):
        made, _ = RowTemplate(json.dumps(settings["row_template"]), "text").apply(row)
        return [(each["text"], each["label"]) for each in made["segments"]]

    settings, findings = with_data(
        {"path": "org/rows", "name": "en", "split": "dev[:5%]", "type": "alpaca", "shards": 2}
    )
    assert (settings["hf_path"], settings["hf_name"], settings["train_split"]) == ("org/rows", "en", "dev")
    assert warned(findings) == {"datasets[0].split", "datasets[0].shards"}
    (prompt, is_learned), answer = texts(settings, {"instruction": "Add", "input": "", "output": "3"})
    assert prompt.endswith("the request.\n\n### Instruction:\nAdd\n\n### Response:\n") and "context" not in prompt
    assert (is_learned, answer) == (False, ("3", True))

    own = {
        "field_instruction": "q",
        "field_output": "a",
        "no_input_format": "[{{ {instruction} ]",
        "system_prompt": "S",
    }
    settings, _ = with_data({"path": "json", "data_files": "a.jsonl", "type": own})
    assert settings["dataset_path"] == "a.jsonl"
    assert texts(settings, {"q": "Why", "a": "So"}) == [("S[{{ Why ]", False), ("So", True)]

    Path("a.txt").write_text("a" * 30)
    Path("b.txt").write_text("b" * 10)
    settings, findings = with_data({"path": "a.txt", "type": "completion"}, {"path": "b.txt", "type": "completion"})
    assert settings["dataset_path"] == "a.txt,0.7500;b.txt,0.2500" and "use_sft" not in settings
    assert warned(findings) == {"datasets"}


def test_llama_factorys_data_sets():
    assert "dataset_info.json is missing" in refused("config", "import", written(FACTORY))
    assert imported(FACTORY, "dataset_path=rows.jsonl")[0]["dataset_path"] == "rows.jsonl"
    dataset_info(mien={"file_name": "a.json"})
    assert "Did you mean mien?" in refused("config", "import", "theirs.yaml")
    dataset_info(mine={"file_name": "a.json", "columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"}})
    settings, findings = imported(FACTORY + "stage: dpo\npref_loss: ipo\npref_ftx: 0.2\ntemplate: qwen\nmax_samples: 9")
    assert Path(settings["dataset_path"]) == Path("data/a.json")
    assert settings["train_data_columns"] == ["ask", "good", "bad"]
    assert (settings["dpo_algo"], settings["dpo_sft_weight"]) == ("ipo", 0.2)
    assert warned(findings) == {"template", "max_samples"}
    dataset_info(mine={"hf_hub_url": "org/rows", "subset": "en", "columns": {"images": "images"}})
    settings, _ = imported(FACTORY)
    assert (settings["hf_name"], settings["use_multimodal"], settings["image_placeholder"]) == ("en", True, "<image>")


def test_lora_targets_match_as_in_peft():
    names = ["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.gate_up_proj"]

    def matched(targets):
        (pattern,) = imported(f"{AXOLOTL}adapter: lora\nlora_target_modules: {targets}")[0]["lora_module_path"]
        return [index for index, name in enumerate(names) if re.search(pattern, name)]

    assert matched("") == [0]
    assert matched("[k_proj, up_proj, absent]") == [1]
    assert matched(r"model.language_model.layers.[\d]+.self_attn.(q|k)_proj") == [0, 1]


def test_trls_script_and_rows_are_found_or_asked_for():
    assert "Add --job" in refused("config", "import", written(TRL + "beta: 0.2"))
    assert imported(TRL + "beta: 0.2", name="my_kto.yaml")[0]["kto_beta"] == 0.2
    assert imported(TRL + "beta: 0.2", "--job", "dpo", name="my_kto.yaml")[0]["dpo_beta"] == 0.2
    settings, findings = imported(TRL, "--job", "sft")
    assert not settings["sft_train_on_completion_only"] and warned(findings) == {"rows"}
    settings, findings = imported(TRL, "--job", "sft", "--rows", "prompt-messages", "--devices", "4")
    assert settings["sft_train_on_completion_only"] and settings["global_batch_size"] == 32 and not warned(findings)
    write_jsonl("rows.jsonl", [{"prompt": "a", "completion": "b", "label": True}])
    _, findings = imported(TRL, "--job", "kto", "dataset_path=rows.jsonl")
    assert "plain strings" in findings["rows"]["reason"]
    settings, _ = imported(TRL + "teacher_model_name_or_path: org/big\nbeta: 0.3")
    assert (settings["teacher_overrides.load_parameters_path"], settings["distill_jsd_beta"]) == ("org/big", 0.3)


def written(text, name="theirs.yaml"):
    Path(name).write_bytes(text.encode())
    return name


def test_a_file_as_people_save_it_gives_a_config_that_loads():
    """The file is named like a template, which the result must not take for its base."""
    text = "\ufeff<<: &shared {learning_rate: 1e-5, seed: 7}\nmodel_name_or_path: org/model\ndataset_name: org/rows\n"
    text += 'max_steps: 1e3\nweight_decay:\neval_strategy: no\n"odd\\nsteps: 1\\e[2J": 1\n'
    result = maxdeck("config", "import", written(text.replace("\n", "\r\n"), "sft.yml"))
    assert "\x1b" not in result.out + result.err and "warning: odd" in result.err
    assert result.out.index("NOT BUILT") < result.out.index("learning_rate")
    keys = ["model_name=gpt2", "load_parameters_path=none", "--json"]
    (loaded,) = maxdeck("config", "show", written(result.out, "job.yml"), *keys).rows()
    assert [loaded[name] for name in ("learning_rate", "steps", "data_shuffle_seed", "use_sft")] == [
        1e-5,
        1000,
        7,
        True,
    ]


def test_secrets_reach_no_output():
    token = "hf_" + "Z" * 30
    text = f"{AXOLOTL}hub_token: ZZZ1\nhf_hub_token: ZZZ2\nenv: {{KEY: ZZZ3}}\nmy_password: ZZZ4\nwandb_name: {token}\n"
    for options in ([], ["--json"]):
        result = maxdeck("config", "import", written(text), "hf_access_token=ZZZ5", *options)
        assert "ZZZ" not in result.out + result.err and "hf_hub_token" in result.out


def test_nothing_is_overwritten_without_force():
    command = ["config", "import", written(AXOLOTL), "--output"]
    assert "--force" in refused(*command, written("mine", "job.yml"))
    assert Path("job.yml").read_text() == "mine"
    assert "the file to import" in refused(*command, "./theirs.yaml", "--force")
    assert "Cannot write" in refused(*command, "absent/job.yml")
    assert not maxdeck(*command, "job.yml", "--force").out
    assert yaml.safe_load(Path("job.yml").read_text())["use_sft"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (AXOLOTL + "rl: ebft", "ebft is not built"),
        (AXOLOTL + "qat: {weight_dtype: int4}", "quantization-aware"),
        (AXOLOTL + "optimizer: lion_8bit", "lion_8bit is not built"),
        (AXOLOTL + "adapter: llama-adapter", "adapter type"),
        (AXOLOTL.replace("org/model", "org/model-bnb-4bit"), "already quantized"),
        (AXOLOTL + "sequence_len: long", "sequence_len should be a number"),
        (AXOLOTL + "weight_decay: -1", "It comes from weight_decay"),
        (AXOLOTL + "trl:\n\tbeta: 1", "not tabs"),
        (AXOLOTL + "seed: !!python/name:os.getpid", "line 4: not plain YAML"),
        (FACTORY + "stage: ppo", "ppo is not built"),
        (TRL + "loss_type: [hinge]\nloss_weights: [1]", "hinge is not built"),
        ("model_name_or_path: org/model\ntemplate: qwen", "does not train"),
        ("compute_environment: LOCAL_MACHINE", "Accelerate"),
        ("base_model: org/model\ndatasets: [3]", "has no path"),
        ("- a", "key: value"),
    ],
)
def test_refusals(text, words):
    assert words in refused("config", "import", written(text))


def test_a_foreign_key_gets_its_counterpart_as_a_hint():
    error = refused(
        "sft", written("micro_batch_size: 2", "job.yml"), "max_steps=5", "use_galore=true", "learning_rat=1"
    )
    for words in ("Use steps.", "Use per_device_batch_size.", "GaLore, which is not built", "mean learning_rate?"):
        assert words in error
    assert "Use lr_schedule_type." in maxdeck("config", "explain", "lr_scheduler").out
