"""Lists the ways to start a job from its config file, and what each needs to be told."""

from collections.abc import Mapping
from typing import NamedTuple

from maxdeck.engine.plan.hardware import Slice


class LaunchOption(NamedTuple):
    """Describes one flag of a `maxdeck launch` command."""

    flag: str
    help: str
    is_required: bool = False
    is_switch: bool = False  # It takes no value.


class Launcher(NamedTuple):
    """Describes one `maxdeck launch` command."""

    description: str
    platforms: tuple[str, ...]
    options: tuple[LaunchOption, ...]


SWITCH_ON = "yes"
_SPOT = LaunchOption("spot", "Use spot machines, which cost less and can be preempted?", is_switch=True)
LAUNCHERS = {
    "tpu-vm": Launcher(
        "every worker of an existing TPU VM, through gcloud",
        ("tpu",),
        (
            LaunchOption("tpu", "The TPU's name, or for multislice the queued resource.", is_required=True),
            LaunchOption("zone", "The Google Cloud zone."),
            LaunchOption("project", "The Google Cloud project."),
        ),
    ),
    "gke": Launcher(
        "a JobSet in Kubernetes, through kubectl",
        ("tpu",),
        (
            LaunchOption("image", "A container image that has maxdeck, bash and tar.", is_required=True),
            LaunchOption("secret", "A Secret of environment variables, such as HF_TOKEN."),
            _SPOT,
        ),
    ),
    "slurm": Launcher(
        "a Slurm batch job, through sbatch",
        ("tpu", "gpu"),
        (
            LaunchOption("partition", "The Slurm partition."),
            LaunchOption("time", "The time limit, as sbatch takes it."),
            LaunchOption("gpus-per-node", "The GPUs that a node has, if not 8."),
        ),
    ),
    # The first launcher for a platform is the form's default, which must not be one that rents machines.
    "sky": Launcher(
        "new machines, created and released by SkyPilot",
        ("tpu", "gpu"),
        (
            LaunchOption("infra", "Where: CLOUD, CLOUD/REGION or CLOUD/REGION/ZONE."),
            _SPOT,
        ),
    ),
    "ssh": Launcher(
        "hosts that you can reach with ssh",
        ("tpu", "gpu"),
        (LaunchOption("hosts", "The hosts, with commas: NAME or USER@NAME.", is_required=True),),
    ),
}


def launchers_for(hardware: Slice) -> dict[str, Launcher]:
    """Returns the launchers that can start a job on this hardware."""
    return {name: launcher for name, launcher in LAUNCHERS.items() if hardware.chip.platform in launcher.platforms}


def launch_arguments(file: str, launcher: str, hardware: Slice, options: Mapping[str, str]) -> list[str]:
    """Returns the arguments of the command that submits a job without asking. Empty options are left out."""
    switches = {option.flag for option in LAUNCHERS[launcher].options if option.is_switch}
    flags = [f"--{flag}={value}" for flag, value in options.items() if value and flag not in switches]
    flags += [f"--{flag}" for flag in sorted(switches) if options.get(flag) == SWITCH_ON]
    return ["launch", launcher, file, f"--hardware={hardware}", *flags, "--yes"]
