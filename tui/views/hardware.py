"""Defines the Hardware view."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.text import size
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import bar, format_metric
from maxdeck.tui.render.table import FactGrid
from maxdeck.tui.views.launches import LaunchesView
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel

if TYPE_CHECKING:  # The first frame does not wait for these imports.
    from maxdeck.engine.plan.hardware import Accelerators, Chip
    from maxdeck.engine.runs.resource_usage import Probe
    from maxdeck.tui.deck_app import DeckApp

_BAR_WIDTH = 12
_COLUMNS: list[Column["Chip"]] = [
    Column("chip", lambda chip: chip.name),
    Column("platform", lambda chip: chip.platform, lambda chip: chip.platform.upper(), priority=1),
    Column("GiB", lambda chip: chip.memory * chip.devices, is_number=True),
    Column("TFLOP/s", lambda chip: chip.tflops and chip.tflops * chip.devices, is_number=True),
    Column("GB/s", lambda chip: chip.bandwidth * chip.devices, priority=2, is_number=True),
    Column("link GB/s", lambda chip: chip.link, priority=4, is_number=True),
    Column("network GB/s", lambda chip: chip.network, priority=5, is_number=True),
    Column("8-bit", lambda chip: [*chip.formats] or None, priority=3),
]


class HardwareView(View["Chip"]):
    """Lists the chips that the planner knows, beside the use of this host's own."""

    TITLE = "Hardware"
    SUMMARY = "This host's chips, those to plan for, and launched jobs"
    IF_EMPTY = "No chips are known."

    def __init__(self, app: "DeckApp") -> None:
        super().__init__(app)
        self._chips: list[Chip] = []
        self._accelerators: Accelerators | None = None
        self._probe: Probe | None = None
        self._host: RenderableType = Text("Reading...", "dim")

    @property
    def status(self) -> str:
        """Says that the table has not been read yet."""
        return "" if self._chips else "reading"

    def rows(self) -> Sequence["Chip"]:
        """Returns the chips, in the order of their table."""
        return self._chips

    def key(self, row: "Chip") -> object:
        """Returns the chip's name."""
        return row.name

    def columns(self) -> Sequence[Column["Chip"]]:
        """Returns the columns: one chip's memory, its bfloat16 peak and its memory bandwidth."""
        return _COLUMNS

    async def follow(self, selected: "Chip | None") -> None:
        """Samples this host's use."""
        self._host = await in_background(self._describe_host)
        self.app.redraw_deck()

    def _describe_host(self) -> RenderableType:
        from maxdeck.engine.plan import hardware
        from maxdeck.engine.runs import resource_usage
        from maxdeck.engine.runs.records import ChipSample, share

        if not self._chips:
            self._accelerators = hardware.host_accelerators()
            # TPUs are never probed: only one process can open them, and that must be the training job.
            if self._accelerators and self._accelerators.platform == "gpu":
                self._probe = resource_usage.platform_probe("gpu")
            self._chips = [chip for chip in hardware.chips() if chip.memory]
        host = resource_usage.host_usage(Path())
        found = self._accelerators
        facts: dict[str, Text | str] = {
            "chips": f"{found.count} x {found.name}" if found else "none, so jobs use the CPU",
            "cores": str(os.cpu_count()),
            "memory": _meter(share(host["memory_used"], host["memory_total"]), f"of {size(host['memory_total'])}"),
            "disk": f"{size(host.get('disk_free', 0))} free",
        }
        if found and found.platform == "tpu" and (holders := hardware.tpu_holders()):
            facts["in use by"] = f"process {holders[0]}"
        readings = resource_usage.chip_usage([self._probe], found.count) if self._probe and found else ()
        for index, chip in enumerate(ChipSample(**reading) for reading in readings):
            facts[f"chip {index}"] = _meter(chip.utilization, f"busy, {format_metric('mfu', chip.memory_share)} full")
        return FactGrid(facts)

    def panels(self, row: "Chip | None") -> Sequence[Panel]:
        """Returns this host's use, and the sizes that the chip comes in."""
        host = text_panel("This host", self._host)
        return [host, Panel(f"Sizes of {row.name}", partial(_sizes, row))] if row else [host]

    def actions(self, row: "Chip | None", marked: Sequence["Chip"]) -> Sequence[Action]:
        """Returns the planner for the chip, the checks of this host, and the launched jobs."""
        app = self.app
        doctor = partial(app.start_task, ["doctor"], "Check this host", shows_output=True)
        launches = partial(app.drill_down, LaunchesView(app))
        actions = [
            Action("d", "check this host", "Check that this host can train", doctor),
            Action("l", "launched jobs", "List the jobs on other machines, to read or stop them", launches),
        ]
        if row:
            plan = partial(app.open_wizard, "mesh", hardware=row.name)
            actions.insert(0, Action("enter", "plan mesh", "Plan a job on this chip", plan))
        return actions


def _meter(share: float | None, text: str) -> Text:
    return Text.assemble(bar(share, _BAR_WIDTH // 2), f" {'-' if share is None else format(share, '.0%')} {text}")


def _sizes(chip: "Chip", width: int, height: int) -> RenderableType:
    from maxdeck.engine.plan.hardware import sizes_of

    sizes = sizes_of(chip)
    shown = sizes if len(sizes) <= height else sizes[: height - 1]
    facts: dict[str, Text] = {}
    for each in shown:
        hosts = f"{each.hosts:,} host" + "s" * (each.hosts > 1)
        memory = size(each.devices * chip.memory * 2**30)
        topology = "x".join(map(str, each.topology))
        shape = f"  {topology}" if width > 50 and len(each.topology) > 1 else ""
        facts[each.name] = Text(f"{memory:>8}  {hosts:>11}{shape}")
    more = [Text(f"and {len(sizes) - len(shown)} more, up to {sizes[-1]}", "dim")] if shown is not sizes else []
    return Group(FactGrid(facts), *more)
