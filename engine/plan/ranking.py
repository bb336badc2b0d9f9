"""Holds the planner's ranking as plain data, which is also its JSON form, and puts it into words."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.text import count, rounded_seconds, size

# The short name of each remat policy that the planner tries, from the most recomputation to the least.
_REMAT_LABELS = {
    "custom": "offload",
    "full": "full",
    "save_dot_with_context_except_mlp": "mlp",
    "minimal_with_context": "minimal",
    "none": "none",
}


class Plan(BaseModel):
    """Holds one candidate's settings and estimates."""

    axes: dict[str, int]
    dcn_axes: dict[str, int]  # The factor of each axis that lies between slices, or between GPU hosts.
    overrides: list[str]
    settings: dict[str, Any]  # The overrides, with their types.
    fits: bool
    bytes_per_device: int
    memory: dict[str, int]
    step_seconds: float
    compute_seconds: float
    communication_seconds: float
    traffic_seconds: dict[str, float]  # By cause, before any overlap with compute.
    bound: str
    tokens_per_second_per_chip: float
    mfu: float | None
    days: float
    cost: float | None
    remat_policy: str | None
    optimizer_memory_host_offload: bool
    gradient_accumulation_steps: int

    @property
    def used_axes(self) -> list[tuple[str, int, bool]]:
        """Returns each axis that is larger than 1, outermost first: its name, its size and whether it is on the DCN."""
        across = [(axis, count, True) for axis, count in self.dcn_axes.items()]
        within = [(axis, count // self.dcn_axes[axis], False) for axis, count in self.axes.items()]
        return [entry for entry in (*across, *within) if entry[1] > 1]

    @property
    def mesh(self) -> str:
        """Returns the mesh in a few words, as in "dcn data 2, fsdp 64"."""
        return ", ".join(axis_label(*entry) for entry in self.used_axes) or "one device"

    @property
    def remat(self) -> str:
        """Returns the short name of the remat policy and of any offloading."""
        policy = str(self.remat_policy)
        return _REMAT_LABELS.get(policy, policy) + ("+opt" if self.optimizer_memory_host_offload else "")

    def time_line(self, most_causes: int | None = None) -> str:
        """Returns a sentence that splits the step time into compute and the kinds of traffic, the longest first."""
        causes = sorted(self.traffic_seconds.items(), key=lambda entry: -entry[1])[:most_causes]
        traffic = ", ".join(f"{cause} {rounded_seconds(seconds, 2)}" for cause, seconds in causes) or "none"
        return f"Compute {rounded_seconds(self.compute_seconds)}. Traffic, partly hidden: {traffic}."


class Ranking(BaseModel):
    """Holds the candidates for one job on one piece of hardware, best first."""

    estimated: bool = True
    model: str
    hardware: str
    platform: str
    chips: int
    devices: int
    limit_bytes: int
    usable_bytes: int
    global_batch_size: int
    max_target_length: int
    tokens: float
    price: float | None  # For one chip and one hour.
    candidates: list[Plan]

    def table(self) -> dict[str, list[str]]:
        """Returns each column's cells by its title. There is a cost only if there is a price."""
        plans = self.candidates
        columns = {
            "mesh": [plan.mesh for plan in plans],
            "remat": [plan.remat for plan in plans],
            "micro": [str(plan.gradient_accumulation_steps) for plan in plans],
            "memory": [size(plan.bytes_per_device) + ("" if plan.fits else " over") for plan in plans],
            "step": [rounded_seconds(plan.step_seconds) for plan in plans],
            "tokens/s": [count(plan.tokens_per_second_per_chip * self.chips) for plan in plans],
            "MFU": ["-" if plan.mfu is None else f"{plan.mfu:.1%}" for plan in plans],
            "bound": [plan.bound for plan in plans],
            "days": [f"{plan.days:,.1f}" for plan in plans],
        }
        return columns if self.price is None else columns | {"cost": [count(plan.cost or 0) for plan in plans]}

    def basis(self) -> str:
        """Returns a sentence on what the days and the cost are for."""
        if self.price is None:
            return f"Days are for {count(self.tokens)} tokens."
        return f"Days and cost are for {count(self.tokens)} tokens, at {self.price:g} per chip-hour."

    def verdict(self) -> str:
        """Returns a sentence on why the first candidate wins."""
        first, *others = self.candidates
        if not first.fits:
            needed = f"{size(first.bytes_per_device)} a device, and {size(self.usable_bytes)} is usable"
            return f"Nothing fits: the smallest needs {needed}. Try a smaller batch or length, or more chips."
        if not others or not others[0].fits:
            return "The first wins because it is the only one that fits."
        second = others[0]
        lead = second.step_seconds / first.step_seconds - 1
        if lead < 0.005:
            return "The first two are equally fast, to within 0.5%, so either will do."
        return f"The first is {lead:.1%} faster than the second because it {_advantage(first, second)}."


def axis_label(axis: str, count: int, is_on_dcn: bool) -> str:
    """Returns an axis with its size, as in "dcn data 2"."""
    return f"{'dcn ' if is_on_dcn else ''}{axis.replace('tensor_sequence', 'tensor+seq')} {count}"


def next_commands(hardware: Slice, words: str) -> dict[str, str]:
    """Returns the commands that follow a plan, by their purpose. `words` are the job's arguments, quoted."""
    commands = {}
    if hardware.chip.can_compile:
        commands["To check it with the compiler:"] = f"maxdeck compile {words} --hardware {hardware}"
    if hardware.chip.platform != "tpu":
        commands["To run it:"] = f"maxdeck train {words}"
    return commands


def _advantage(first: Plan, second: Plan) -> str:
    """Returns what saves the first plan the most time over the second, as the rest of a sentence about it."""
    compute_saved = second.compute_seconds - first.compute_seconds
    traffic_saved = second.step_seconds - first.step_seconds - compute_saved
    saved = {cause: x - first.traffic_seconds.get(cause, 0) for cause, x in second.traffic_seconds.items()}
    if traffic_saved > compute_saved and saved:
        cause = max(saved, key=saved.__getitem__)
        seconds = [rounded_seconds(plan.traffic_seconds.get(cause, 0)) for plan in (first, second)]
        return f"has less {cause} traffic: {_against(seconds)} a step"
    policies = [*_REMAT_LABELS]
    orders = [policies.index(plan.remat_policy) for plan in (first, second) if plan.remat_policy in policies]
    if len(orders) == 2 and orders[0] > max(orders[1], policies.index("full")):
        return f"has the memory to recompute less: remat {_against([first.remat, second.remat])}"
    if first.gradient_accumulation_steps < second.gradient_accumulation_steps:
        counts = [str(plan.gradient_accumulation_steps) for plan in (first, second)]
        return f"fits in fewer microbatches: {_against(counts)}"
    return (
        f"computes less on each device: {_against([rounded_seconds(plan.compute_seconds) for plan in (first, second)])}"
    )


def _against(values: Sequence[str]) -> str:
    return " against ".join(values)
