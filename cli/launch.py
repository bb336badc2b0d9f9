"""Defines `maxdeck launch local`, `tpu-vm`, `gke` and `slurm`."""

import os
import shlex
import shutil
import subprocess
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from maxdeck.cli.options import JobArguments
from maxdeck.cli.output import say
from maxdeck.cli.wizards.interview import Interview
from maxdeck.engine import notices
from maxdeck.engine.errors import InputError, JobError
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.engine.launch.cloud import Workload
    from maxdeck.engine.launch.command import LaunchCommand, ToolCall

app = typer.Typer(help="Start a multi-host job on TPU VMs, GKE, Slurm or this machine.", rich_markup_mode=None)
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would run, and run nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
Hardware = Annotated[str, typer.Option(metavar="NAME", help="The hardware, such as v6e-256, 2xv5p-128 or h100-16.")]
Program = Annotated[str, typer.Option(metavar="PATH", help="The maxdeck program on the hosts.")]
Zone = Annotated[str, typer.Option(help="The Google Cloud zone. Default: the tool's.", show_default=False)]
Project = Annotated[str, typer.Option(help="The Google Cloud project. Default: the tool's.", show_default=False)]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option", metavar="FLAG", help="A flag for the tool that submits it: --option=--qos=high. Repeatable."
    ),
]


@app.command()
def local(
    arguments: JobArguments = None,
    processes: Annotated[int, typer.Option("--processes", "-n", min=2, max=64, help="The number of processes.")] = 2,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train in several processes on this machine, one per simulated host.

    Examples:
      maxdeck launch local job.yml -n 2
    """
    from maxdeck.engine.jobs.preflight import load_training_config
    from maxdeck.engine.jobs.run_names import run_folder
    from maxdeck.engine.launch.command import LaunchCommand
    from maxdeck.engine.launch.local import plan_processes, run_elastic_processes, run_processes

    with notices.suppressed():  # The job prints them.
        command = LaunchCommand(load_training_config(arguments or []), arguments or [])
        folder = command.folder_named(run_folder(command.config).path.name)
    plan = plan_processes(command, processes)
    for process in plan:
        say(shlex.join(["env", *map("=".join, process.variables.items()), *process.arguments]))
    if not dry_run:
        _ask(yes or not is_interactive())  # Local processes cost nothing, so a script need not confirm.
        _say_how_to_watch(folder)
        run = run_elastic_processes if command.config.hosts.elastic_enabled else run_processes
        raise typer.Exit(run(plan, command.secrets))


@app.command("tpu-vm")
def tpu_vm(
    tpu: Annotated[str, typer.Option(metavar="NAME", help="The TPU's name, or for multislice the queued resource.")],
    hardware: Hardware,
    arguments: JobArguments = None,
    zone: Zone = "",
    project: Project = "",
    program: Program = "maxdeck",
    options: Options = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train on every worker of an existing TPU VM, through gcloud.

    Examples:
      # Print the gcloud command. Without --dry-run, it is run
      maxdeck launch tpu-vm job.yml base_output_directory=gs://my-bucket/runs --tpu my-pod --hardware v6e-16 --dry-run
    """
    from maxdeck.engine.launch.cloud import on_tpu_vms

    command, work = _plan(arguments, hardware, program, tpu_only=True)
    if work.hardware.hosts * work.hardware.slices > 1:
        _require_shared_folder(command, "/")
    if command.secrets:
        notices.notice("hf_access_token is not sent. Set HF_TOKEN in the workers' ~/.profile, or log in there.")
    if _submit(command, on_tpu_vms(work, tpu, program, zone, project), options, dry_run, yes):
        say(f"Each worker prints to ~/maxdeck-{work.name}.log. Look there if the run does not appear.")


@app.command()
def gke(
    hardware: Hardware,
    image: Annotated[str, typer.Option(help="A container image that has maxdeck and bash.")],
    arguments: JobArguments = None,
    tool: Annotated[
        Literal["kubectl", "xpk", "gcluster"], typer.Option(metavar="kubectl|xpk|gcluster", help="The submitting tool.")
    ] = "kubectl",
    restarts: Annotated[int, typer.Option(min=0, help="Times to restart, and resume, after a failure.")] = 3,
    secret: Annotated[str, typer.Option(help="kubectl: a Secret of variables, such as HF_TOKEN.")] = "",
    service_account: Annotated[str, typer.Option(help="kubectl: the pods' service account.")] = "",
    volume: Annotated[list[str] | None, typer.Option(metavar="CLAIM:/PATH", help="kubectl: a volume to mount.")] = None,
    cluster: Annotated[str, typer.Option(help="xpk and gcluster: the cluster.")] = "",
    zone: Zone = "",
    project: Project = "",
    program: Program = "maxdeck",
    options: Options = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train on TPUs in Kubernetes, as a JobSet.

    It submits the job through kubectl, XPK or Cluster Toolkit (gcluster).

    Examples:
      # Print the JobSet. Without --dry-run, it is submitted
      maxdeck launch gke job.yml base_output_directory=gs://my-bucket/runs --hardware v6e-16 --image IMAGE --dry-run
    """
    from maxdeck.engine.launch import cloud

    if tool == "kubectl" and (cluster or zone or project):
        raise InputError("kubectl has no --cluster, --zone or --project. Choose with --option=--context=NAME.")
    if tool != "kubectl" and (secret or service_account or volume):
        raise InputError(f"--secret, --service-account and --volume are for kubectl. Give {tool}'s own with --option.")
    if tool == "xpk" and not cluster:
        raise InputError("xpk needs --cluster.")
    command, work = _plan(arguments, hardware, program, tpu_only=True)
    if tool == "kubectl":
        call = cloud.by_kubectl(work, image, restarts, secret, service_account or "default", volume or [])
        _require_shared_folder(command, *(mount.partition(":")[2].rstrip("/") + "/" for mount in volume or []))
    elif work.is_elastic:
        raise InputError(f"{tool} restarts every slice when one is lost. For elastic_enabled=true, use --tool kubectl.")
    else:
        call = (cloud.by_xpk if tool == "xpk" else cloud.by_gcluster)(work, image, restarts, cluster, zone, project)
        _require_shared_folder(command, "/")
    if command.secrets:
        notices.notice("hf_access_token is not sent. Keep HF_TOKEN in a Secret, which kubectl's --secret names.")
    _submit(command, call, options, dry_run, yes)


@app.command()
def slurm(
    hardware: Hardware,
    arguments: JobArguments = None,
    partition: Annotated[str, typer.Option(help="The partition, if not the default.", show_default=False)] = "",
    time: Annotated[str, typer.Option(help="The time limit, as sbatch takes it.", show_default=False)] = "",
    program: Program = "maxdeck",
    options: Options = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train in a Slurm batch job, with one task per node.

    Examples:
      # Print the sbatch script. Without --dry-run, it is submitted
      maxdeck launch slurm job.yml --hardware h100-16 --time 12:00:00 --dry-run
    """
    from maxdeck.engine.launch.cloud import on_slurm

    command, work = _plan(arguments, hardware, program, tpu_only=False)
    _submit(command, on_slurm(work, partition, time), options, dry_run, yes)


def _plan(
    arguments: list[str] | None, hardware: str, program: str, *, tpu_only: bool
) -> tuple["LaunchCommand", "Workload"]:
    from maxdeck.engine.config.axes import mesh_shape
    from maxdeck.engine.config.load import load_job
    from maxdeck.engine.launch.cloud import Workload, job_name
    from maxdeck.engine.launch.command import LaunchCommand
    from maxdeck.engine.plan.hardware import find_slice

    found = find_slice(hardware)
    command = LaunchCommand(load_job(arguments or []), arguments or [])
    if tpu_only and found.chip.platform != "tpu":
        raise InputError(f"This launcher is for TPUs, and {found} is not one. For GPUs, see `maxdeck launch slurm`.")
    if command.config.hardware.simulate_devices or command.config.hardware.hardware not in (None, found.chip.platform):
        raise InputError(f"The job's hardware= or simulate_devices= would leave {found} unused. Remove that key.")
    mesh_shape(command.config.hardware, found.all_devices, found.islands)  # Raises if the mesh does not fit.
    script = command.script(program)
    is_elastic = command.config.hosts.elastic_enabled
    return command, Workload(job_name(command.run_name), found, script, is_elastic)


def _require_shared_folder(command: "LaunchCommand", *mounts: str) -> None:
    if not command.folder.startswith(("gs://", "s3://", *mounts)):
        raise InputError(
            f"{command.folder} would be on each host's own disk. Set base_output_directory to a bucket, or to the "
            "full path of a file system that every host mounts."
        )


def _submit(command: "LaunchCommand", call: "ToolCall", options: list[str] | None, dry_run: bool, yes: bool) -> bool:
    from maxdeck.engine.launch.command import ToolCall, refuse_tokens

    call = ToolCall([*call.arguments, *(options or [])], call.input)
    refuse_tokens(str(call))
    say(call)
    if dry_run:
        return False
    tool = call.arguments[0]
    if not shutil.which(tool):
        raise InputError(f"{tool} is not on PATH. Install it, or take what --dry-run prints to a machine that has it.")
    _ask(yes)
    variables = os.environ | (command.secrets if tool == "sbatch" else {})  # Slurm hands them on to the job.
    if code := subprocess.run(call.arguments, input=call.input.encode() or None, env=variables).returncode:
        raise JobError(f"{tool} failed, with exit code {code}.")
    _say_how_to_watch(command.folder)
    return True


def _ask(yes: bool) -> None:
    if not yes and not is_interactive():
        raise InputError("There is no terminal to ask in. Give --yes to run this, or --dry-run only to print it.")
    if not Interview({}, yes).confirm("Run this?"):
        raise typer.Exit(1)


def _say_how_to_watch(folder: str) -> None:
    say(f"To watch it: maxdeck monitor {shlex.quote(folder)}")
