"""Runs a sweep's members in this process, one at a time and rung by rung, and keeps its record.

Every host makes the same calls. The first one reads the runs and writes the record, and the others take its word.
"""

import gc
import shlex
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from maxdeck.engine import notices
from maxdeck.engine.config.sources import without_secrets
from maxdeck.engine.errors import DivergedError, InputError, OutOfMemoryError, TooLargeError, did_you_mean, first_line
from maxdeck.engine.jobs.build import build_job, training_mesh
from maxdeck.engine.jobs.preflight import without_process_keys
from maxdeck.engine.jobs.run import SweepStage, train
from maxdeck.engine.jobs.shared_work import SharedWork
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import hold_run_folder
from maxdeck.engine.runs.events import Event, history, scalars
from maxdeck.engine.runs.folder import RunFolder, folder_of
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.log import Watcher
from maxdeck.engine.runs.recent import remember_folder
from maxdeck.engine.runs.records import Process
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.sweep.plan import SweepPlan, raise_for_members
from maxdeck.engine.sweep.pruning import RUNGS, losers
from maxdeck.engine.sweep.record import END, Evaluation, Member, Sweep, read_sweep, write_sweep
from maxdeck.engine.sweep.stopping import clear_stop_request, forward_stop_request
from maxdeck.engine.train.loop import steps_at
from maxdeck.engine.train.optimizers.hyperparameters import Hyperparameters

# It is called with a member and the share of its steps that it is about to reach, and yields a watcher for its events.
Display = Callable[[Member, float], AbstractContextManager[Watcher]]


class SweepRunner:
    """Trains a sweep's members. Its decisions depend only on their scores, so a repeat makes the same ones."""

    def __init__(self, plan: SweepPlan, devices: Sequence[jax.Device], display: Display) -> None:
        self._plan = plan
        self._devices = devices
        self._display = display
        self._shared = SharedWork()
        self._is_asked_to_stop = False
        self.signal_number: int | None = None
        stored = hosts.from_first(self._resumed_record().model_dump_json() if hosts.is_first() else None, topic="sweep")
        self.sweep = Sweep.model_validate_json(stored)
        names = (member.name for member in self.sweep.members)
        configs = (without_process_keys(member.config) for member in plan.members)
        self._configs = {name: config.updated(run_name=name) for name, config in zip(names, configs, strict=True)}

    def run(self) -> None:
        """Trains until every member has finished, failed or lost, or until a signal or a request stops one of them."""
        if hosts.is_first():
            clear_stop_request(self._plan.folder)
        self._check_members()
        try:
            if self._run_rungs():
                self.sweep.state = "done"
        finally:
            self.sweep.note_exit()
            self._save()

    def _run_rungs(self) -> bool:
        """Returns whether the sweep got to its end."""
        contenders = self.sweep.members
        for share in self._rungs():
            if len(contenders) < RUNGS[share]:
                continue
            if not all(self._advance(member, share) for member in contenders):
                return False
            contenders = self._survivors(contenders, share)
        if not all(self._advance(member, END) for member in contenders):
            return False
        # If all the leaders failed late, the best of those that were stopped take their place.
        for member in self.sweep.ranked():
            has_winner = any(each.state == "done" for each in self.sweep.members)
            if member.state == "pruned" and not has_winner and not self._advance(member, END):
                return False
        return True

    def _rungs(self) -> Sequence[float]:
        if self._plan.options.no_early_stop:
            return ()
        if not all(config.checkpoint.enable_checkpointing for config in self._configs.values()):
            notice("No member is stopped early, since with enable_checkpointing=false none can pause for the others.")
            return ()
        return [*RUNGS]

    def _survivors(self, contenders: Sequence[Member], share: float) -> list[Member]:
        """Marks the losers at a rung, and returns the rest. One that passed it without an evaluation continues.

        A member that is known to fail later still competes here, as it did before that was known.
        """
        scores = {x.name: score for x in contenders if (score := self.sweep.score(x, share)) is not None}
        lost = losers(scores, share, maximizes=self.sweep.maximizes)
        for member in contenders:
            if member.name in lost and member.state == "paused":
                member.state = "pruned"
                member.reason = f"Its {self.sweep.metric} was worse than the median after {share:.0%} of its steps."
        return [x for x in contenders if x.name not in lost and (x.name in scores or not x.has_failed)]

    def _advance(self, member: Member, share: float) -> bool:
        """Trains a member up to a share of its steps, unless it has been there. Returns whether the sweep continues."""
        if member.reached >= share:
            self._require_metric(member.evaluations[member.reached].metrics)
        elif not member.has_failed:
            member.state = "running"
            member.reason = ""
            self._save()
            self._train(member, share)
            self._save()
            gc.collect()  # The run's arrays must be freed before the next one's are made.
        return not (self._is_asked_to_stop or self.signal_number)

    def _train(self, member: Member, share: float) -> None:
        run = self._run_of(member)
        stage = SweepStage(share, self._shared)
        watch = partial(self._watch, run)
        try:
            with hold_run_folder(run) as mirror, self._display(member, share) as display:
                train(self._configs[member.name], run, self._devices, [display, watch], mirror, stage=stage)
        except (DivergedError, OutOfMemoryError, TooLargeError) as error:
            self._require_failure_on_all_hosts(error)
            member.state = "diverged" if isinstance(error, DivergedError) else "failed"
            member.reason = first_line(error, 1000)
        self.signal_number = next(iter(hosts.exchange(stage.signals.signal_number, topic="signal").values()), None)
        if hosts.is_first() and not member.has_failed:
            self._read_result(member, run, share)
        for field, value in Member.model_validate_json(hosts.from_first(member.model_dump_json(), topic="member")):
            setattr(member, field, value)
        if member.has_failed:
            notice(f"{shlex.join(member.overrides)} ranks last, and the sweep continues. {member.reason}")

    def _require_failure_on_all_hosts(self, error: Exception) -> None:
        """Raises the error unless every host has failed too. The others would be left waiting in a collective."""
        try:
            hosts.exchange(channel="member-failures", seconds=self._plan.config.hosts.jax_distributed_heartbeat_timeout)
        except hosts.HostFailedError:
            raise error from None

    def _watch(self, run: RunFolder, event: Event) -> None:
        if event["type"] == "start" and hosts.is_first():
            forward_stop_request(self._plan.folder, run)
        elif event["type"] == "eval":
            self._require_metric(scalars(event))
        elif event["type"] == "request" and event["action"] == "stop":
            self._is_asked_to_stop = True

    def _read_result(self, member: Member, run: RunFolder, share: float) -> None:
        """Takes a member's state and its evaluations from its log, after it was to train up to `share`."""
        summary = read_summary(run)
        logged = {event["step"]: scalars(event) for event in history(run.events)[1]}
        if not logged:
            raise InputError(f"{run.path} has no evaluation to rank it by. Set eval_dataset_path to more data.")
        steps = summary.facts.steps or 0
        for rung in RUNGS:
            if (step := steps_at(rung, steps)) in logged:
                member.evaluations[rung] = Evaluation(step=step, metrics=logged[step])
        member.state = "paused" if summary.steps_done >= steps_at(share, steps) else "stopped"
        if summary.state == "done":
            member.evaluations[END] = Evaluation(step=max(logged), metrics=logged[max(logged)])
            member.state = "done"
        if member.evaluations and self.sweep.score(member) is None:
            member.state = "diverged"
            member.reason = f"Its {self.sweep.metric} is not finite at step {member.scored_step}."

    def _require_metric(self, logged: Collection[str]) -> None:
        metric = self.sweep.metric
        if metric not in logged:
            hint = did_you_mean(metric, logged)
            raise InputError(f"The evaluations have no {metric}.{hint} Set --metric to one of: {', '.join(logged)}.")

    def _check_members(self) -> None:
        """Builds the new members' jobs, since some values can be refused only once the devices and data are known."""
        distinct = {
            tuple(value for key, value in member.settings.items() if key not in Hyperparameters._fields): member
            for member in self.sweep.members
        }
        if len(distinct) == 1:  # The first member's start checks as much.
            return
        problems: dict[str, list[str]] = {}
        for member in (member for member in distinct.values() if member.state == "waiting"):
            config = self._configs[member.name]
            try:
                with notices.suppressed():
                    build_job(config, self._run_of(member), training_mesh(config, self._devices))
            except TooLargeError:
                continue  # It ranks last when its turn comes.
            except InputError as error:
                for problem in error.problems:
                    problems.setdefault(problem, []).append(shlex.join(member.overrides))
        raise_for_members(problems, len(distinct))

    def _run_of(self, member: Member) -> RunFolder:
        return replace(folder_of(self._plan.config, member.name), host=hosts.index())

    def _resumed_record(self) -> Sweep:
        """Returns the record of this command's members, with what an earlier attempt has learnt about them."""
        plan = self._plan
        stored = read_sweep(plan.folder)
        earlier = {member.name: member for member in stored.members} if stored else {}
        members = plan.named_members()
        for member in members:
            known = earlier.get(member.name)
            if known and self._run_of(member).events.is_dir():
                member.evaluations = known.evaluations
                if known.state in ("done", "diverged"):  # The others are decided, or tried, again.
                    member.state = known.state
                    member.reason = known.reason
                elif known.evaluations:
                    member.state = "paused"
        return Sweep(
            name=plan.name,
            arguments=["train", *plan.options.words(), "--", *without_secrets(plan.arguments)[0]],
            working_directory=str(Path.cwd()),
            metric=plan.metric,
            maximizes=plan.maximizes,
            members=members,
            process=Process(**this_process()),
        )

    def _save(self) -> None:
        if hosts.is_first():
            self.sweep.updated = time.time()
            write_sweep(self._plan.folder, self.sweep)
            remember_folder(self._plan.directory)
