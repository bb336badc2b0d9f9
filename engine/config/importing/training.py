"""Works out the settings of the run's length, schedule, batch, evaluation and reports."""

import math
import re

from maxdeck.engine.config.importing.draft import Draft
from maxdeck.engine.config.importing.source import word

_AXOLOTL_WARMUP_RATIO = 0.03
_AXOLOTL_MOST_WARMUP_STEPS = 100
_PROMPT_TOKENS = 1024  # TRL has no limit, and maxdeck's rows need one.


def import_length(draft: Draft) -> None:
    """Sets the steps or the epochs, and the length of a row."""
    if draft.number("max_steps") > 0:
        draft.map("max_steps", steps=draft.count("max_steps"))
        draft.irrelevant("max_steps sets the run's length.", "num_train_epochs")
    else:
        draft.irrelevant("It sets no limit.", "max_steps")
        epochs = draft.number("num_train_epochs")
        draft.map("num_train_epochs", num_epoch=math.ceil(epochs))
        if epochs != math.ceil(epochs):
            reason = f"Epochs are whole, so {epochs} became {math.ceil(epochs)}. To stop sooner, set steps."
            draft.not_built("num_train_epochs", reason)
    if draft.samples:
        prompt = draft.count("max_prompt_length", _PROMPT_TOKENS)
        draft.map("max_prompt_length", max_prefill_predict_length=prompt)
        draft.not_built("max_prompt_length", f"A prompt of more than {prompt} tokens is dropped.")
        draft.map("max_completion_length", max_target_length=prompt + draft.count("max_completion_length"))
        draft.irrelevant("The prompt's and the completion's limits set the length.", "max_length")
        return
    draft.map("max_length", max_target_length=draft.count("max_length"))
    if draft.tool == "trl" and draft.source.settings.get("max_length", 0) is None:
        draft.not_built("max_length", "Rows always have a limit. Set max_target_length to that of the longest.")


def import_schedule(draft: Draft) -> None:
    """Sets the warm-up, and where the decay ends."""
    steps = draft.settings.get("steps")
    is_axolotl = draft.tool == "axolotl"
    # Axolotl takes warmup_steps whenever it is given, and transformers only when it is above 0.
    has_steps = "warmup_steps" in draft.values if is_axolotl else draft.is_on("warmup_steps")
    name = "warmup_steps" if has_steps else "warmup_ratio"
    has_default_ratio = is_axolotl and name not in draft.values
    draft.values.setdefault(name, _AXOLOTL_WARMUP_RATIO if is_axolotl else 0)
    amount = draft.number(name)
    is_ratio = name == "warmup_ratio" or amount < 1
    if word(draft.values["lr_scheduler_type"]) == "constant":
        draft.irrelevant("The constant schedule has no warm-up.", name)
        draft.map("lr_scheduler_type", warmup_steps=0)
    elif is_ratio and amount and not (is_axolotl and steps):
        draft.map(name, warmup_steps_fraction=amount)
    else:
        count = int(amount * (steps or 0)) if is_ratio else int(amount)
        count = min(count, _AXOLOTL_MOST_WARMUP_STEPS) if has_default_ratio else count
        if is_axolotl and not count and amount:
            draft.map(name, warmup_steps_fraction=amount)
        else:
            draft.map(name, warmup_steps=2 if is_axolotl and count == 1 else count)  # Axolotl never takes just one.
    draft.irrelevant("Another key sets the warm-up.", "warmup_steps", "warmup_ratio")

    for floor in ("lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio"):
        if floor in draft.values:
            draft.map(floor, learning_rate_final_fraction=draft.number(floor))
    if (floor := "lr_scheduler_kwargs.min_lr") in draft.values and draft.number("learning_rate"):
        draft.map(floor, learning_rate_final_fraction=draft.number(floor) / draft.number("learning_rate"))
    if (decay := "lr_scheduler_kwargs.num_decay_steps") in draft.values and steps:
        draft.map(decay, wsd_decay_steps_fraction=draft.number(decay) / steps)


def import_batch(draft: Draft, devices: int | None) -> None:
    """Sets the batch size. `devices` is the number that the file was written for, if the user has said."""
    size, accumulation = "per_device_train_batch_size", "gradient_accumulation_steps"
    rows = draft.count(size)
    microbatches = draft.count(accumulation)
    if "batch_size" in draft.values:  # Axolotl's, which is for one device too.
        microbatches = max(draft.count("batch_size") // rows, 1)
        draft.map("batch_size", gradient_accumulation_steps=microbatches)
    sharing = 1  # The devices that work on the same rows.
    for axis in ("tensor", "context"):
        if (ways := draft.count(f"{axis}_parallel_size")) > 1:
            draft.map(f"{axis}_parallel_size", **{f"ici_{axis}_parallelism": ways})
            sharing *= ways
        draft.irrelevant("It is 1.", f"{axis}_parallel_size")
    total = rows * microbatches * max((devices or 1) // sharing, 1)
    if draft.samples:
        group = draft.count("num_generations")
        draft.map(size, accumulation, batch_size=max(total // group, 1))
        if not devices:
            draft.not_built(size, "The prompts in a batch are counted for one GPU. If you used more, add --devices.")
    elif "global_batch_size" in draft.values:
        draft.map("global_batch_size", size, global_batch_size=draft.count("global_batch_size"))
    elif devices:
        draft.map(size, global_batch_size=total)
        draft.map(accumulation, gradient_accumulation_steps=microbatches)
    else:
        draft.map(size, per_device_batch_size=rows / sharing if rows % sharing else rows // sharing)
        draft.map(accumulation, gradient_accumulation_steps=microbatches)


def import_evaluation(draft: Draft) -> None:
    """Sets whether and how often the job evaluates. It runs after the data sets, which may name evaluation data."""
    has_data = draft.is_on("test_split_size") or draft.is_on("test_datasets") or draft.is_on("eval_dataset")
    is_implied = draft.tool in ("axolotl", "llama-factory-v1") and "eval_strategy" not in draft.values
    evaluates = has_data if is_implied else draft.is_on("eval_strategy") and (has_data or draft.tool == "trl")
    if not evaluates:
        draft.values.setdefault("eval_strategy", "no")
        draft.map("eval_strategy", eval_interval=-1)
        if draft.is_on("test_split_size"):
            draft.not_built("test_split_size", "With no evaluation, no rows are held out from training.")
        draft.irrelevant("The job does not evaluate.", "test_split_size", "eval_steps", "evals_per_epoch")
        return
    share = draft.number("test_split_size")
    if 0 < share < 1:
        draft.map("test_split_size", eval_holdout_fraction=share)
    elif share:
        draft.not_built("test_split_size", "5% of the rows are held out, up to 256. Set eval_holdout_fraction.")
    draft.irrelevant("It holds out no rows.", "test_split_size")
    fallback = "The job evaluates after each tenth of the run, at least 50 steps apart. Set eval_interval."
    _import_period(draft, "eval_interval", ("eval_strategy", "eval_steps", "evals_per_epoch"), fallback)


def import_reports(draft: Draft) -> None:
    """Sets the run's name, its seeds, its checkpoints and where its metrics go."""
    # Not the folder itself: it may hold the other tool's checkpoints.
    if name := re.sub(r"[^\w.+-]", "-", re.split(r"[/\\]", draft.text("output_dir").rstrip("/\\"))[-1]).strip("."):
        draft.map("output_dir", run_name=name)
    draft.irrelevant("The run gets a folder of its own in ./runs.", "output_dir")
    draft.map("seed", init_weights_seed=draft.number("seed"))
    order_seed = "data_seed" if "data_seed" in draft.values else "seed"
    draft.map(order_seed, data_shuffle_seed=draft.number(order_seed))
    fallback = "The job saves every ten minutes and at its end. Set checkpoint_period for more."
    if "save_strategy" in draft.values and not draft.is_on("save_strategy"):
        draft.map("save_strategy", checkpoint_interval_seconds=0)
        draft.irrelevant("The job saves only at its end.", "save_steps", "saves_per_epoch")
    else:
        _import_period(draft, "checkpoint_period", ("save_strategy", "save_steps", "saves_per_epoch"), fallback)
    services = {word(each) for each in draft.names("report_to")}
    draft.map("report_to", **({"enable_wandb": True} if services & {"wandb", "all"} else {}))
    if services - {"wandb", "tensorboard", "none", "all"}:
        draft.not_built("report_to", "Metrics go to TensorBoard and Weights & Biases only.", changes_result=False)
    if "wandb_project" in draft.values:
        is_wanted = draft.is_on("use_wandb") or "use_wandb" not in draft.values
        draft.map("wandb_project", enable_wandb=is_wanted, wandb_project_name=draft.text("wandb_project"))


def _import_period(draft: Draft, key: str, names: tuple[str, str, str], fallback: str) -> None:
    """Sets a number of steps between events, which theirs may give as steps, as a share of the run or by epoch."""
    strategy, period, per_epoch = names
    steps = draft.settings.get("steps")
    amount = draft.number(period)
    if word(draft.values.get(strategy, "steps")) != "steps":
        draft.not_built(strategy, fallback, changes_result=False)
        draft.irrelevant(f"{strategy} does not count steps.", period)
    elif amount >= 1 or (amount > 0 and steps):
        draft.map(strategy, period, **{key: int(amount) if amount >= 1 else math.ceil(amount * (steps or 0))})
    else:
        draft.map(strategy)
        if period in draft.values:
            draft.not_built(period, fallback, changes_result=False)
    if per_epoch in draft.values:
        draft.not_built(per_epoch, fallback, changes_result=False)
