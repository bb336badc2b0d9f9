"""Launches a job under Slurm, with one task per node. The nodes must share this machine's files and maxdeck."""

import os
import re
import shlex
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.launch.command import quote
from maxdeck.engine.launch.remote.submission import (
    SIGTERM_CODE,
    TERMINATION_GRACE_SECONDS,
    JobState,
    JobStatus,
    Submission,
    SubmittedJob,
    WorkerLog,
)
from maxdeck.engine.launch.remote.tools import ToolCall, ask_tool, flags
from maxdeck.engine.launch.remote.workload import Workload
from maxdeck.engine.plan.hardware import GPUS_PER_HOST
from maxdeck.engine.program import PROGRAM

# For a job on part of a node, where Slurm's default may be one core.
CORES_PER_GPU = 8
GIB_PER_GPU = 48
_TAIL_BYTES = 2**24
_STATES: dict[str, JobState] = {
    **dict.fromkeys(("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"), "running"),
    **dict.fromkeys(("FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY", "DEADLINE"), "failed"),
    **dict.fromkeys(("CANCELLED", "TIMEOUT", "PREEMPTED"), "ended"),
    "COMPLETED": "done",
}


class SlurmJob(SubmittedJob):
    """Refers to a batch job, and the file that all its tasks print to."""

    kind: Literal["slurm"] = "slurm"
    id: str
    output: str = ""

    def status(self) -> JobStatus:
        """Returns the job's state in the queue, which forgets a job some minutes after its end."""
        try:
            line = ask_tool("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T %r")
        except JobError as error:
            if "Invalid job id" not in str(error):
                raise
            line = ""
        if not line.strip():
            return JobStatus("ended")
        state, _, reason = line.strip().partition(" ")
        return JobStatus(_STATES.get(state, "waiting"), state if reason == "None" else f"{state}: {reason}")

    def logs(self, lines: int) -> list[WorkerLog]:
        """Splits the end of the job's output by task. Slurm's own messages come last."""
        if not Path(self.output).is_file():
            return []
        with Path(self.output).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
        by_task: dict[int | None, deque[str]] = defaultdict(lambda: deque(maxlen=lines))
        for line in text.splitlines(keepends=True):
            labelled = re.match(r" *(\d+): ", line)
            by_task[int(labelled[1]) if labelled else None].append(line[labelled.end() :] if labelled else line)
        ends = re.findall(r"^srun: error: .*: tasks? (\d+)\S*: Exited with exit code (\d+)", text, re.MULTILINE)
        codes = {int(task): int(code) for task, code in ends}
        tasks = sorted(task for task in by_task if task is not None)
        logs = [WorkerLog(f"task {task}", "".join(by_task[task]), codes.get(task)) for task in tasks]
        return logs + ([WorkerLog("slurm", "".join(by_task[None]))] if None in by_task else [])

    def stop(self) -> None:
        """Cancels the job, which gives it the cluster's KillWait to save."""
        if self.status().is_active:
            ask_tool("scancel", self.id)


def on_slurm(
    work: Workload,
    *,
    partition: str,
    time: str,
    gpus_per_node: int | None,
    cores: int | None,
    memory: str,
    continues: bool,
    program: str,
    options: Sequence[str],
) -> Submission:
    """Returns the sbatch submission. With `continues`, the job requeues itself at its time limit."""
    nodes, gpus = _layout(work, gpus_per_node)
    work.require_mesh(nodes)
    if gpus and nodes == 1 and gpus < (gpus_per_node or GPUS_PER_HOST):
        cores = cores or CORES_PER_GPU * gpus
        memory = memory or f"{GIB_PER_GPU * gpus}G"
    size = flags(nodes=nodes, ntasks_per_node=1, gpus_per_node=gpus)
    size += [f"--cpus-per-task={cores}" if cores else "--exclusive", f"--mem={memory or 0}"]
    limits = flags(partition=partition, time=time, signal=f"TERM@{TERMINATION_GRACE_SECONDS}")
    restart = ["--requeue", "--open-mode=append", *["--no-kill"] * work.is_elastic]
    arguments = ["sbatch", "--parsable", f"--job-name={work.name}", *size, *limits, *restart, *options]
    call = ToolCall(arguments, _batch_script(work, program, cores, continues))

    def submit() -> SlurmJob:
        printed = call.run(work.secrets, keeps_output=True)  # Slurm hands the environment on to the job.
        if not (number := re.search(r"^\d+", printed, re.MULTILINE)):
            raise JobError("sbatch printed no job id, so no job was submitted.")
        output = re.findall(r"^ *StdOut=(.*)$", ask_tool("scontrol", "show", "job", number[0]), re.MULTILINE)
        return SlurmJob(id=number[0], output="".join(output))

    def find_earlier() -> SlurmJob | None:
        numbers = ask_tool("squeue", "--noheader", "--me", f"--name={work.name}", "--format=%A").split()
        return SlurmJob(id=numbers[0]) if numbers else None

    return Submission("sbatch", str(call), submit, find_earlier)


def _layout(work: Workload, gpus_per_node: int | None) -> tuple[int, int | None]:
    """Returns the number of nodes, and the GPUs that the job takes on each."""
    hardware = work.hardware
    if hardware.chip.platform != "gpu":
        if gpus_per_node:
            raise InputError(f"--gpus-per-node is for GPUs, and {hardware} has none.")
        return work.hosts, None
    gpus = min(hardware.chips, gpus_per_node or GPUS_PER_HOST)
    if hardware.chips % gpus:
        raise InputError(f"Nodes of {gpus} GPUs cannot make up {hardware}. Change --gpus-per-node or --hardware.")
    return hardware.all_devices // gpus, gpus


def _batch_script(work: Workload, program: str, cores: int | None, continues: bool) -> str:
    on_failure = "--kill-on-bad-exit=0 --no-kill --wait=0" if work.is_elastic else "--kill-on-bad-exit=1"
    # Some versions of srun do not inherit --cpus-per-task, and would bind the task to one core.
    binding = f"--cpus-per-task={cores}" if cores else "--cpu-bind=none"
    task = work.script(quote(program) if program else shlex.join(PROGRAM))
    # A job that saves and exits within a preemption's GraceTime counts as failed, unless it requeues itself.
    is_preempted = "scontrol show job $SLURM_JOB_ID | grep -q 'PreemptTime=[0-9]'"
    condition = f"[ $code = {SIGTERM_CODE} ]" + ("" if continues else f" && {is_preempted}")
    lines = [
        "#!/bin/bash",
        f"task() {{ {task}; }}",
        f'srun {on_failure} {binding} --label bash -c "$(declare -f task); task"',
        "code=$?",
        f"if {condition}; then scontrol requeue $SLURM_JOB_ID; fi",
        "exit $code",
    ]
    return "".join(f"{line}\n" for line in lines)
