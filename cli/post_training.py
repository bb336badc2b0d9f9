"""Defines `maxdeck sft`, `dpo`, `kto`, `reward`, `distill` and `rl`: each is `train` with a template and a switch."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from maxdeck.cli import rehearsal
from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.train import DashboardFlag, DetachFlag, DryRunFlag, train
from maxdeck.engine.errors import InputError

_SMALL = "load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct"


def _with_switch(job: str, arguments: list[str]) -> list[str]:
    from maxdeck.engine.config.sources import split_arguments, with_template
    from maxdeck.engine.config.values import typed

    name, keys = split_arguments(arguments)
    if typed(keys.get(f"use_{job}", "true")) is False:
        raise InputError(f"use_{job}=false is training on text. Remove it, or run `maxdeck train`.")
    return [*with_template(name, arguments, job), f"use_{job}=true"]


def _with_teacher(arguments: list[str]) -> list[str]:
    from maxdeck.engine.config.sources import find_config, read_config, split_arguments, with_template
    from maxdeck.engine.config.values import typed

    name, keys = split_arguments(arguments)
    given = read_config(find_config(name or "distillation")) | keys
    if not any(x and str(key).startswith(("teacher_overrides", "offline_data_dir")) for key, x in given.items()):
        raise InputError("There is no teacher. Set teacher_overrides.load_parameters_path.")
    is_on_policy = typed(given.get("use_rl", "false")) is True
    return with_template(name, arguments, "on_policy_distillation" if is_on_policy else "distillation")


# For each job's command, the function that turns its arguments into those of `train`.
TRAIN_ARGUMENTS: dict[str, Callable[[list[str]], list[str]]] = {
    "train": list,
    "sft": partial(_with_switch, "sft"),
    "dpo": partial(_with_switch, "dpo"),
    "kto": partial(_with_switch, "kto"),
    "reward": partial(_with_switch, "reward"),
    "distill": _with_teacher,
    "rl": partial(_with_switch, "rl"),
}


def _command(name: str, purpose: str, example: str) -> Callable[..., None]:
    """Returns a command that runs `train` with the job's template and switch."""

    def command(
        arguments: JobArguments = None,
        dry_run: DryRunFlag = False,
        dashboard: DashboardFlag = False,
        detach: DetachFlag = False,
        as_json: JsonFlag = False,
    ) -> None:
        train(TRAIN_ARGUMENTS[name](arguments or []), dry_run, dashboard, detach, as_json)

    command.__name__ = name
    command.__doc__ = f"{purpose}\n\nExamples:\nmaxdeck {name} {example}"
    return command


def distill(
    arguments: JobArguments = None,
    dry_run: DryRunFlag = False,
    on_policy: Annotated[
        bool, typer.Option("--on-policy", help="Learn on the student's own answers to prompts. It sets use_rl=true.")
    ] = False,
    dashboard: DashboardFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Distill a teacher model into a student.

    Examples:
      maxdeck distill model_name=gpt2 teacher_overrides.load_parameters_path=openai-community/gpt2-large dataset_path=some.txt
    """  # noqa: E501 (the help wraps its examples)
    given = [*(arguments or []), *(["use_rl=true"] if on_policy else [])]
    train(TRAIN_ARGUMENTS["distill"](given), dry_run, dashboard, detach, as_json)


def rl(
    arguments: JobArguments = None,
    dry_run: DryRunFlag = False,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Sample and score without training, and report on the rewards.")
    ] = False,
    prompts: Annotated[int, typer.Option(min=1, metavar="N", help="The prompts that --rehearse samples for.")] = 32,
    dashboard: DashboardFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train with reinforcement learning: GRPO and its variants.

    Examples:
      maxdeck rl load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=questions.jsonl num_batches=200
    """
    train_arguments = TRAIN_ARGUMENTS["rl"](arguments or [])
    if not rehearse:
        train(train_arguments, dry_run, dashboard, detach, as_json)
    elif dry_run or dashboard or detach:
        raise InputError("--rehearse trains nothing, so it cannot go with --dry-run, --dashboard or --detach.")
    else:
        rehearsal.rehearse(train_arguments, prompts, as_json)


COMMANDS = (
    _command(
        "sft",
        "Fine-tune a model on conversations (supervised fine-tuning).",
        f"{_SMALL} dataset_path=chats.jsonl",
    ),
    _command(
        "dpo",
        "Train on preference pairs with DPO, IPO, ORPO or SimPO.",
        f"{_SMALL} dataset_path=pairs.jsonl",
    ),
    _command(
        "kto",
        "Train on answers that are each labelled good or bad, with KTO.",
        f"{_SMALL} dataset_path=labelled.jsonl",
    ),
    _command(
        "reward",
        "Train a reward model on preference pairs.",
        f"{_SMALL} dataset_path=pairs.jsonl",
    ),
    distill,
    rl,
)
