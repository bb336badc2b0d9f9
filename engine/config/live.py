"""Lists the keys that a live run can change, and checks a request to change them."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from maxdeck.engine.config import checks
from maxdeck.engine.config.load import unknown_key, validate
from maxdeck.engine.config.schema import FIELDS, SECTION_OF, Config
from maxdeck.engine.config.values import NOTHING, as_text
from maxdeck.engine.errors import InputError

ConfigT = TypeVar("ConfigT", bound=Config)

LENGTH_KEYS = {"steps", "learning_rate_schedule_steps", "num_epoch"}  # Each of them can decide when a run ends.
SCHEDULE_KEYS = (
    "steps",
    "learning_rate",
    "lr_schedule_type",
    "learning_rate_schedule_steps",
    "warmup_steps_fraction",
    "warmup_steps",
    "learning_rate_final_fraction",
    "wsd_decay_steps_fraction",
    "wsd_decay_style",
    "cooldown_steps",
    "cooldown_final_fraction",
)
# The compiled step takes each of these as an input, or does not depend on it.
LIVE_KEYS = (
    *SCHEDULE_KEYS,
    "gradient_clipping_threshold",
    "adam_weight_decay",
    "adam_b1",
    "adam_b2",
    "muon_weight_decay",
    "muon_beta",
    "mixture_weights",
    "num_epoch",
    "eval_interval",
    "checkpoint_period",
    "checkpoint_interval_seconds",
)
_LARGEST_FLOAT32 = 3.4e38


def with_values(config: ConfigT, settings: Mapping[str, Any]) -> ConfigT:
    """Returns the config with some keys changed. The values are JSON data, as `Config.flat` gives them."""
    typed = Config.from_flat(settings).sections
    return config.updated(**{name: getattr(typed[SECTION_OF[name]], name) for name in settings})


def checked_request(
    config: Config, asked: Mapping[str, Any], *, step: int, batch: int, data_sets: int
) -> dict[str, Any]:
    """Returns the values of a request as JSON data, or raises an InputError with all of its problems.

    The run has done `step` steps, its next batch has the number `batch`, and it mixes `data_sets` data sets.
    """
    texts = {name: as_text(value) for name, value in asked.items()}
    if problems := [*_key_problems(texts)]:
        raise InputError(*problems)
    if "mixture_weights" in texts:
        texts["mixture_weights"] = _mixture_schedule(config, texts["mixture_weights"], batch)
    typed, problems = validate(texts)
    if problems:
        raise InputError(*problems)
    settings = {name: value for name, value in typed.flat().items() if name in asked}
    changed = with_values(config, settings)
    problems = [*_value_problems(config, changed, settings, step, data_sets)]
    known = {*checks.training_problems(config)}
    problems += [problem for problem in checks.training_problems(changed) if problem not in known]
    if problems:
        raise InputError(*problems)
    return settings


def _key_problems(texts: Mapping[str, Any]) -> Iterator[str]:
    for name, value in texts.items():
        if name not in FIELDS:
            yield unknown_key(name)
        elif name not in LIVE_KEYS:
            yield (
                f"{name} cannot change in a live run. Stop the run and resume it with that key, or use "
                "`maxdeck runs fork`. `maxdeck runs set --help` lists the keys that can."
            )
        elif isinstance(value, str) and value.strip().lower() in (*NOTHING, "auto"):
            yield f"{name} needs a value, since a live run chooses none by itself."


def _mixture_schedule(config: Config, value: Any, batch: int) -> Any:
    """Adds plain weights to the run's schedule at its next batch. A mapping by step replaces the schedule."""
    if isinstance(value, dict) or str(value).lstrip().startswith("{"):
        return value
    return {start: [*weights] for start, weights in config.data.mixture_weights} | {batch: value}


def _value_problems(
    config: Config, changed: Config, settings: Mapping[str, Any], step: int, data_sets: int
) -> Iterator[str]:
    if "steps" in settings and settings["steps"] <= step:
        yield f"The run has done {step} steps, so steps must be larger. `maxdeck runs stop` ends it now."
    if "eval_interval" in settings and (config.run.eval_interval or 0) < 1:
        yield "The run started without evaluation, so it has no data for one. Resume it with eval_dataset_path."
    elif "eval_interval" in settings and settings["eval_interval"] < 1:
        yield "A live run cannot turn its evaluation off. Set a large eval_interval instead."
    if "mixture_weights" in settings and data_sets < 2:
        yield "mixture_weights needs a run that mixes several data sets, and this one does not."
    elif "mixture_weights" in settings and any(len(weights) != data_sets for _, weights in settings["mixture_weights"]):
        yield f"mixture_weights needs {data_sets} weights, one for each data set, with commas between them."
    for name, value in settings.items():
        if name in changed.optimizer.unused_keys():
            yield f"{name} has no effect with opt_type={config.optimizer.opt_type}."
        if isinstance(value, float) and value > _LARGEST_FLOAT32:
            yield f"{name}={value} is too large for float32."
