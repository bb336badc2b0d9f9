"""Schedules against transformers, and what evaluations do: early stopping, the best checkpoint and samples."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from references import save_chat_model, their_greedy, torch, transformers
from trl_side import SAME_STEPS, logged_by, trained_by_trl, turns

import maxdeck as library
from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.optimizer import OptimizerConfig
from maxdeck.engine.config.schema import RunConfig
from maxdeck.engine.train.early_stopping import LossHistory
from maxdeck.engine.train.optimizers.hyperparameters import Hyperparameters
from support import TINY, logprobs, maxdeck, metrics, refused, write_jsonl, write_sentences


@pytest.mark.parametrize("warmup", [0, 4, 0.13])
@pytest.mark.parametrize("name", ["constant", "linear", "inverse_sqrt", "cosine"])
def test_a_schedule_is_transformers_own(name, warmup):
    steps = 30
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    warmup_steps = transformers.TrainingArguments("unused", warmup_steps=warmup, use_cpu=True).get_warmup_steps(steps)
    theirs = transformers.get_scheduler(name + "_with_warmup" * (name == "constant"), optimizer, warmup_steps, steps)
    keys = {"warmup_steps" if isinstance(warmup, int) else "warmup_steps_fraction": warmup}
    if name == "cosine":
        keys["lr_schedule_convention"] = "transformers"
    config = OptimizerConfig(learning_rate=0.5, lr_schedule_type=name, learning_rate_final_fraction=0, **keys)
    expected = [0.5 * theirs.lr_lambdas[0](step) for step in range(steps)]
    np.testing.assert_allclose(Hyperparameters.of(config, steps).rate_at(np.arange(steps)), expected, atol=1e-7)


def test_early_stopping_ends_where_transformers_does():
    random = np.random.default_rng(0)
    arguments = transformers.TrainingArguments("unused", use_cpu=True, metric_for_best_model="loss")
    ends = set()
    for _ in range(30):
        config = RunConfig(early_stopping_patience=random.integers(1, 4).item(), early_stopping_threshold=0.05)
        theirs = transformers.EarlyStoppingCallback(config.early_stopping_patience, 0.05)
        state, control, ours = transformers.TrainerState(), transformers.TrainerControl(), LossHistory()
        for number, loss in enumerate(5 + random.normal(-0.1, 0.1, 99).cumsum()):
            theirs.on_evaluate(arguments, state, control, {"eval_loss": loss})
            state.best_metric = min(loss, state.best_metric or loss)  # The trainer does this after its callbacks.
            ours.add(loss, config.early_stopping_threshold)
            assert bool(ours.key_that_stops(config)) == control.should_training_stop
            if control.should_training_stop:
                ends.add(number)
                break
    assert len(ends) > 5


def events(run, kind):
    lines = (line for path in sorted(Path("runs", run, "events/host0").iterdir()) for line in path.open())
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def test_an_overfitting_run_stops_early_across_a_resume_and_means_its_best_checkpoint():
    write_sentences(count=4)
    write_sentences("new.jsonl", 40)
    job = ["train", *TINY, "dataset_path=data.jsonl", "eval_dataset_path=new.jsonl", "eval_interval=5", "run_name=a"]
    job += ["learning_rate_schedule_steps=200", "warmup_steps=0", "early_stopping_patience=3", "eval_start_step=2"]
    job += ["load_best_checkpoint=true"]
    assert "by early_stopping_patience=3" in maxdeck(*job).err
    losses = {each["step"]: each["loss"] for each in library.Run("a").evaluations()}
    best = min(losses, key=losses.get)
    assert [*losses] == [*range(2, best + 16, 5)] and best > 2
    assert sorted(int(path.name) for path in Path("runs/a/checkpoints").iterdir()) == [best - 1, best + 14]
    assert logprobs("a") == logprobs(f"runs/a/checkpoints/{best - 1}") != logprobs(f"runs/a/checkpoints/{best + 14}")
    assert "Another early_stopping_patience extends it" in maxdeck(*job).err
    maxdeck(*job, "early_stopping_patience=4")
    assert len(metrics("a")) == best + 20 and events("a", "state")[-1]["reason"] == "early_stopping_patience"


@pytest.mark.slow
def test_a_target_ends_the_run_and_the_evaluation_batch_size_changes_no_loss():
    write_sentences()
    job = ["train", *TINY, "dataset_path=data.jsonl", "eval_dataset_path=data.jsonl", "eval_interval=2", "steps=99"]
    job += ["target_eval_loss=4", "gradient_accumulation_steps=2"]
    maxdeck(*job, "run_name=a")
    maxdeck(*job, "eval_per_device_batch_size=7", "run_name=b")
    first, second = ([each["loss"] for each in library.Run(name).evaluations()] for name in "ab")
    assert first[-1] <= 4 < min(first[:-1]) and second == pytest.approx(first, rel=1e-5)
    maxdeck(*job, "eval_per_device_batch_size=1", "eval_steps=1", "steps=1", "run_name=c")
    maxdeck(*job, "eval_steps=1", "steps=1", "run_name=d")
    assert library.Run("c").evaluations()[0]["loss"] != pytest.approx(library.Run("d").evaluations()[0]["loss"])
    assert "needs evaluations" in refused(*job, "eval_interval=-1", "--dry-run")


def test_token_accuracy_is_trls_and_samples_are_the_models_own():
    model, tokenizer = save_chat_model("model")
    rows = [{"prompt": turns("user", x), "completion": turns("assistant", "aaaaab" + x)} for x in ("Hi", "So", "Why?")]
    write_jsonl("rows.jsonl", rows)
    keys = ["dataset_path=rows.jsonl", "eval_dataset_path=rows.jsonl", "max_target_length=48", "global_batch_size=3"]
    keys += ["packing=false", "learning_rate=0.5", "eval_interval=2", "eval_prompts=Hi, you", "eval_sample_tokens=5"]
    maxdeck("sft", *SAME_STEPS, *keys, "run_name=a")
    trainer = trained_by_trl("SFT", rows, learning_rate=0.5)
    expected = logged_by(trainer, "mean_token_accuracy")[:3]
    assert metrics("a", "token_accuracy") == pytest.approx(expected) and 0 < expected[-1] < 1
    assert library.Run("a").evaluations()[1]["token_accuracy"] == pytest.approx(expected[2])
    ids = tokenizer.apply_chat_template(turns("user", "Hi, you"), add_generation_prompt=True)["input_ids"]
    answers = [tokenizer.decode(their_greedy(x, ids, 5), skip_special_tokens=True) for x in (model, trainer.model)]
    samples = {event["step"]: event["text"] for event in events("a", "sample")}
    assert [*samples] == [0, 2, 3] and [samples[0], samples[3]] == answers


def test_lora_takes_its_own_learning_rate_unless_one_is_given():
    def rate(*arguments):
        return load_job([*arguments, "model_name=gpt2"], lambda _: ()).optimizer.learning_rate

    lora = "enable_lora=true"
    assert [rate("sft"), rate("sft", lora), rate("dpo", lora), rate("base", lora)] == [2e-5, 2e-4, 1e-5, 3e-4]
    assert rate("distillation", lora) == 3e-4 and rate("sft", lora, "learning_rate=2e-5") == 2e-5
    Path("job.yml").write_text("base_config: sft.yml\nlearning_rate: 1e-5\n")
    assert rate("job.yml", lora) == 1e-5
    Path("shown.yml").write_text(maxdeck("config", "show", "rl", lora, "--changed").out)
    assert rate("shown.yml") == 3e-5  # It is the key's own default too, and must not be raised again.


@pytest.mark.slow
def test_a_resume_and_a_fork_keep_a_lora_runs_rate():
    write_sentences()
    job = ["train", *(key for key in TINY if "learning_rate" not in key), "dataset_path=data.jsonl", "run_name=a"]
    job += ["enable_lora=true", "lr_schedule_type=constant", "warmup_steps=0"]
    maxdeck(*job, "learning_rate=3e-5", "steps=1")  # As the last release chose it.
    maxdeck(*job, "steps=2")
    maxdeck("runs", "fork", "a", "run_name=b", "steps=3")
    assert metrics("b", "learning_rate") == pytest.approx([3e-5] * 3)


OBJECTIVE = "from maxdeck.objectives import TokenLoss\n\nOBJECTIVE = TokenLoss(lambda logprobs: -{} * logprobs)\n"


@pytest.mark.slow
def test_an_objective_in_a_file_runs_detached_and_resumes_only_as_it_was():
    write_sentences()
    Path("loss.py").write_text(OBJECTIVE.format(2))
    job = ["train", *TINY, "dataset_path=data.jsonl", "steps=1"]
    (plain,) = maxdeck(*job, "--json").rows()
    (own,) = maxdeck(*job, "objective_path=loss.py", "--json", "--detach").rows()
    while library.Run(own["path"]).state not in ("done", "failed", "crashed"):
        time.sleep(0.2)
    assert metrics(own["path"]) == pytest.approx([2 * metrics(plain["path"])[0]])
    more = [*job, "steps=2", f"run_name={Path(own['path']).name}"]
    assert "was trained with objective_path=loss.py" in refused(*more)
    Path("loss.py").write_text(OBJECTIVE.format(3))
    assert "loss.py" in refused(*more, "objective_path=loss.py")
    Path("loss.py").write_text("OBJECTIVE = 3")
    assert "should set OBJECTIVE" in refused(*job, "objective_path=loss.py")
