"""Prepares a branch of a run: chooses its settings, and which of its parent's later changes it repeats."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from maxdeck.engine import notices
from maxdeck.engine.config import checks
from maxdeck.engine.config.live import LENGTH_KEYS, LIVE_KEYS, SCHEDULE_KEYS, with_values
from maxdeck.engine.config.load import merge_settings, validate
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import to_yaml, without_defaults
from maxdeck.engine.config.sources import read_config
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.native import Checkpoint, saved_steps
from maxdeck.engine.jobs.inputs import digests_of, find_inputs
from maxdeck.engine.jobs.requested import changed_settings, request_record, settings_to_clone
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.branch_folder import write_branch
from maxdeck.engine.runs.changes import new_values, read_lineage, settings_at
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.recent import full_name
from maxdeck.engine.runs.records import Fork, JobFacts, SettingChange
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage import buckets
from maxdeck.engine.storage.staging import UNFINISHED

START = "start"


class Branch(NamedTuple):
    """Describes a branch that is ready to train."""

    run: RunFolder
    keys: dict[str, Any]  # Its command gives these, before the user's own.
    is_new: bool


def prepare_branch(parent: RunFolder, checkpoint: str | None, overrides: Mapping[str, Any], cooldown: int) -> Branch:
    """Creates a branch, unless the same command has already done so.

    `checkpoint` is the name of one of the parent's, or `START`. None means the newest.
    """
    branch = _branch_folder(parent, overrides)
    is_beside = full_name(parent.path.parent) == full_name(branch.path.parent)
    parent_name = parent.path.name if is_beside else full_name(parent.path)
    keys: dict[str, Any] = {"run_name": branch.path.name, "base_output_directory": str(branch.path.parent)}
    if fork := _existing_fork(branch, parent_name, checkpoint):
        if cooldown:
            keys |= _cooldown_keys(merge_settings(settings_at(branch, fork.step), {}), fork.step, cooldown)
        return Branch(branch, keys, is_new=False)

    fork = Fork(parent=parent_name, step=_first_step(parent, checkpoint))
    summary = read_summary(parent)
    if "objective" in (summary.facts.inputs or {}):
        raise InputError(f"{parent.path} has an objective from Python. Continue it there, by load_full_state_path.")
    resolved = _config_at(parent, fork.step)
    own_keys = {*overrides}
    if cooldown:
        _require_cooldown_fits(resolved, fork.step, overrides)
        keys |= _cooldown_keys(resolved, fork.step, cooldown)
        own_keys |= set(SCHEDULE_KEYS)
    inherited = _inherited_settings(parent, resolved, own_keys)
    with notices.suppressed():  # Training gives them.
        unchanged = merge_settings(inherited, {})
        config = merge_settings(inherited, keys | {**overrides}, checks.training_problems)
    edits = changed_settings(config.flat(), unchanged.flat())
    edited = with_values(resolved, {name: value for name, value in edits.items() if value is not None})
    steps = edited.run.steps or 0
    if steps <= fork.step and not own_keys & (LENGTH_KEYS - {"steps"}):
        raise InputError(f"The branch has done {fork.step} of its {steps} steps. Raise steps, or add --cooldown.")
    if not fork.step:
        _report_changed_inputs(unchanged, summary.facts)

    earlier = [change.model_copy(update={"cause": "parent"}) for change in summary.changes if change.step < fork.step]
    later = _repeated_changes(summary.changes, fork.step, {*own_keys, *edits})
    latest = without_defaults(with_values(config, new_values(later)).flat())
    files = {branch.config.name: to_yaml(latest).encode(), branch.requested.name: request_record(config, edited)}
    write_branch(branch, parent, fork, summary.facts.model_copy(update={"steps": steps}), earlier + later, files)
    return Branch(branch, keys, is_new=True)


def _inherited_settings(parent: RunFolder, resolved: Config, own_keys: set[str]) -> dict[str, Any]:
    """Returns the parent's keys. Those that were automatic stay so, unless another choice would change the training."""
    settings = settings_to_clone(parent, resolved) | {"global_batch_size": resolved.batch.global_batch_size}
    if (resolved.run.eval_interval or 0) > 0:
        settings["eval_interval"] = resolved.run.eval_interval
    if not own_keys & LENGTH_KEYS:
        settings["num_epoch"] = resolved.data.num_epoch
    return settings


def _branch_folder(parent: RunFolder, overrides: Mapping[str, Any]) -> RunFolder:
    """Returns the branch's folder, which is beside its parent unless base_output_directory is given."""
    place = {name: overrides[name] for name in ("run_name", "base_output_directory") if name in overrides}
    config, problems = validate(place)
    if problems:
        raise InputError(*problems)
    if not config.run.run_name:
        raise InputError(f"A branch needs a name. Add one, such as run_name={parent.path.name}-branch.")
    is_elsewhere = "base_output_directory" in place
    directory = buckets.any_path(config.run.base_output_directory) if is_elsewhere else parent.path.parent
    return RunFolder(directory / config.run.run_name)


def _existing_fork(branch: RunFolder, parent: str, checkpoint: str | None) -> Fork | None:
    """Returns the fork if the branch exists, or None if its name is free. Refuses a name that is taken."""
    with buckets.failures_as_bad_input(branch.path):
        names = buckets.entries(branch.path)
        if UNFINISHED in names or not (buckets.has_files(branch.path) or branch.path.is_file()):
            return None
    fork = read_summary(branch).fork
    if fork and fork.parent == parent and checkpoint in (None, str(fork.step - 1) if fork.step else START):
        return fork
    what = f"a branch of {fork.origin}" if fork else "not a branch of that run"
    raise InputError(f"{branch.path} exists, and is {what}. Set another run_name.")


def _first_step(parent: RunFolder, checkpoint: str | None) -> int:
    """Returns the number of steps done at the parent's checkpoint."""
    if checkpoint == START:
        return 0
    names = [folder.name for folder in saved_steps(parent.checkpoints)]
    name = names[0] if checkpoint is None and names else checkpoint
    if name not in names:
        wanted = f"no checkpoint {checkpoint}" if names else "no checkpoint"
        listed = f" It has: {', '.join(reversed(names))}." if names else ""
        raise InputError(f"{parent.path} has {wanted}.{listed} --step {START} forks it from its beginning.")
    return int(name) + 1


def _config_at(parent: RunFolder, step: int) -> Config:
    """Returns the config with which the parent trained a step, or would have."""
    if not step:
        return merge_settings(settings_at(parent, 0), {})
    checkpoint = Checkpoint(parent.checkpoints / str(step - 1))
    if "data_position" not in checkpoint.record:
        raise InputError(f"{checkpoint.folder} is a converted checkpoint. Start from it by load_parameters_path.")
    place = {"base_output_directory": read_config(parent.config).get("base_output_directory", "")}
    return merge_settings(
        read_config(checkpoint.folder / "config.yml") | place | read_lineage(parent).settings_from(step), {}
    )


def _require_cooldown_fits(config: Config, step: int, overrides: Collection[str]) -> None:
    if given := [name for name in ("steps", "cooldown_steps") if name in overrides]:
        raise InputError(f"--cooldown sets {given[0]} itself. Remove one of them.")
    start = (config.run.steps or 0) - config.optimizer.cooldown_steps
    if config.optimizer.cooldown_steps and step > start:
        raise InputError(f"The run's own cooldown began at step {start}. Fork it from an earlier checkpoint.")


def _cooldown_keys(config: Config, step: int, cooldown: int) -> dict[str, int]:
    """Returns the keys that end the run with a cooldown from `step`, and leave the schedule before it as it was."""
    length, _ = config.optimizer.schedule_steps(config.run.steps or 0)
    return {"steps": step + cooldown, "cooldown_steps": cooldown, "learning_rate_schedule_steps": length}


def _repeated_changes(changes: Sequence[SettingChange], step: int, own: Collection[str]) -> list[SettingChange]:
    """Returns the parent's changes after the fork that the branch makes too. Its own keys keep their values."""
    later = [change for change in changes if change.step > step and change.key not in own]
    if left_out := [f"{change.key} at step {change.step}" for change in later if change.key not in LIVE_KEYS]:
        notice(f"The branch leaves out the parent's later changes that need a restart: {short_list(left_out)}.")
    repeated = [change.model_copy(update={"cause": "set"}) for change in later if change.key in LIVE_KEYS]
    if listed := short_list(f"{change.key}={change.new} at step {change.step}" for change in repeated):
        notice(f"The branch repeats the parent's later changes: {listed}. A key in this command replaces them.")
    return repeated


def _report_changed_inputs(config: Config, facts: JobFacts) -> None:
    """Gives a notice if a branch from the start cannot begin as its parent did. A resume checks that by itself."""
    recorded = facts.inputs or {}
    if changed := [name for name, x in digests_of(find_inputs(config)).items() if recorded.get(name, x) != x]:
        notice(f"The branch will differ from its parent, which had other content in: {short_list(changed)}.")
