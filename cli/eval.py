"""Defines `maxdeck eval`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from maxdeck.cli.options import JsonFlag, Model, Overrides, parse_overrides
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import counted
from maxdeck.engine.errors import DamagedCheckpointError, InputError, first_line, require_extra
from maxdeck.engine.evaluate.plan import EvalPlan, EvalResults, as_scores, with_errors
from maxdeck.engine.infer.model_config import HOST_KEYS, TEMPLATE_KEYS, decoder_keys, found_model, inference_config
from maxdeck.engine.notices import notice

OptionalStrings = list[str] | None


def evaluate(
    model: Model,
    overrides: Overrides = None,
    tasks: Annotated[
        OptionalStrings,
        typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness: names, patterns or YAML files."),
    ] = None,
    perplexity: Annotated[
        OptionalStrings, typer.Option(metavar="FILE", help="A text, JSONL or Parquet file, folder or glob. Repeatable.")
    ] = None,
    include_path: Annotated[OptionalStrings, typer.Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Few-shot examples before each question.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Evaluate only the first N questions or rows.")] = None,
    chat: Annotated[
        bool, typer.Option("--apply-chat-template", help="Format prompts with the model's chat template.")
    ] = False,
    unsafe: Annotated[
        bool, typer.Option("--confirm-run-unsafe-code", help="Let a task run the code that the model writes.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="MODEL is a run: evaluate each of its checkpoints, until it ends.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model on benchmark tasks, or by perplexity.

    The tasks are those of lm-evaluation-harness, and need the eval extra. A run's scores are added to its event log.

    Examples:
      maxdeck eval mine --perplexity other.txt
      maxdeck eval openai-community/gpt2 --tasks hellaswag,arc_easy --limit 100
      # Score each new checkpoint on the CPU while the run trains
      maxdeck eval mine --watch --tasks arc_easy hardware=cpu
    """
    names = [name.strip() for each in tasks or () for name in each.split(",") if name.strip()]
    keys = parse_overrides(overrides)
    plan = EvalPlan(names, perplexity or [], include_path or [], num_fewshot, limit, chat, unsafe)
    if not plan.tasks and not plan.texts:
        raise InputError("Say what to score: --tasks NAME, or --perplexity FILE.")
    if plan.tasks:
        require_extra("--tasks", "eval", "lm_eval")
        os.environ.setdefault("TQDM_DISABLE", "1")  # The harness's bars would be drawn over maxdeck's.
    elif include_path or num_fewshot is not None or chat or unsafe:
        notice("Without --tasks, only --limit has an effect on the scores.")
    asked = asdict(plan) | {"keys": {name: value for name, value in keys.items() if name != "hf_access_token"}}
    if watch and keys.keys() & HOST_KEYS:
        raise InputError("--watch runs on one host. On several, evaluate one checkpoint at a time.")
    checkpoints = _watched(model, keys, asked) if watch else [_own_checkpoint(model, keys)]
    for checkpoint, results in _evaluated(model, keys, plan, checkpoints, skips_damaged=watch):
        _report(model, checkpoint, results, asked, as_json=as_json)


def _evaluated(
    model: str, keys: Mapping[str, Any], plan: EvalPlan, checkpoints: Iterable[Path | None], *, skips_damaged: bool
) -> Iterator[tuple[Path | None, EvalResults]]:
    """Yields the results for each checkpoint. On several hosts, only the first does."""
    from maxdeck.engine.infer.on_hosts import inference_devices
    from maxdeck.engine.parallel import hosts

    evaluation = None
    others = (*decoder_keys(), *TEMPLATE_KEYS, *HOST_KEYS, "max_target_length", "train_data_columns", "data_encoding")
    with ExitStack() as stack:
        for checkpoint in checkpoints:
            name = str(checkpoint or model)
            try:
                config = inference_config(name, keys, others)
                with counted("loading") as progress:
                    if evaluation is None:
                        devices = stack.enter_context(inference_devices(config, plan, checkpoint and checkpoint.name))
                        from maxdeck.engine.evaluate.evaluation import Evaluation

                        evaluation = Evaluation(plan, config, devices)
                    else:
                        evaluation.model.use_checkpoint(name)
                    results = evaluation.results(progress)
            except InputError as error:
                is_lost = checkpoint and (isinstance(error, DamagedCheckpointError) or not checkpoint.exists())
                if not (skips_damaged and is_lost):
                    raise
                notice(f"Skipping {name}, which is damaged or was deleted meanwhile.")
                continue
            if hosts.is_first():
                yield checkpoint, results


def _own_checkpoint(model: str, keys: Mapping[str, Any]) -> Path | None:
    from maxdeck.engine.formats.native import MaxdeckModel, from_newest_intact

    found = found_model(model, keys)
    return from_newest_intact(found.checkpoints, lambda x: x.folder) if isinstance(found, MaxdeckModel) else None


def _watched(name: str, keys: Mapping[str, Any], asked: Mapping[str, Any]) -> Iterator[Path]:
    from maxdeck.engine.evaluate.checkpoints import unscored
    from maxdeck.engine.runs.folder import find_run

    run = find_run(name, keys.get("base_output_directory") or "runs")
    notice(f"Watching {run.path} for checkpoints that do not have these scores.")
    yield from unscored(run, asked)
    notice("The run has ended, and no checkpoint is left to score.")


def _report(
    model: str, checkpoint: Path | None, results: EvalResults, asked: Mapping[str, Any], *, as_json: bool
) -> None:
    from maxdeck.engine.evaluate.checkpoints import run_of
    from maxdeck.engine.runs.scores import write_scores

    run = run_of(checkpoint) if checkpoint else None
    step = int(checkpoint.name) if run and checkpoint else None
    if as_json:
        print_json({"model": model, "checkpoint": step, "results": results})
    else:
        say(model if step is None else f"{model}, checkpoint {step}")
        rows = [
            (task, name, value if isinstance(value, int) else f"{value:.4f}", None if error is None else f"{error:.4f}")
            for task, name, value, error in with_errors(results)
        ]
        print_table(("task", "metric", "value", "stderr"), rows)
    if run and step is not None:
        try:
            write_scores(run, step, asked, as_scores(results))
        except OSError as error:
            notice(f"The scores are not in the log of {run.path}: {first_line(error)}")
