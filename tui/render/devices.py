"""Renders hosts and their chips, in the most detailed of three layouts that fits."""

import math
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.runs import health
from maxdeck.engine.runs.event_text import mesh_suffix
from maxdeck.engine.runs.records import HostSample, MemorySample
from maxdeck.engine.text import size
from maxdeck.tui.render.figures import ABSENT, ago, bar

_RAMP = "▁▂▃▄▅▆▇█"


def device_grid(situation: health.RunSnapshot, width: int, height: int) -> RenderableType:
    """Renders each host's memory, utilization and step time, and flags slow and silent hosts."""
    facts = situation.summary.facts
    hosts = situation.hosts
    if not hosts:
        return Text("The job has not sampled its devices yet.", "dim")
    flags = dict.fromkeys(health.slow_hosts(hosts), "slow") | dict.fromkeys(health.silent_hosts(situation), "silent")
    title = f"{facts.devices or ABSENT} x {facts.device_kind} on {facts.hosts} host(s){mesh_suffix(facts.mesh)}"
    heading = Text.assemble((title, "bold"), (f"  sampled {ago(max(host.time for host in hosts.values()))}", "dim"))
    everyone = [(number, hosts.get(number), flags.get(number, "")) for number in range(facts.hosts)]
    if sum(len(host.chips) + 3 if host else 2 for _, host, _ in everyone) < height - 1 or facts.hosts == 1:
        return Group(heading, *(line for entry in everyone for line in _in_full(*entry, width)))
    for is_wide in (True, False):
        cells = [_in_brief(*entry, len(str(facts.hosts - 1)), is_wide) for entry in everyone]
        rows = _tiled(cells, width)
        if len(rows) <= height - 3:
            break
    key = f"host, chips' memory, chips' use ({'%' if is_wide else _RAMP}), step time. * slow, ? silent"
    listed = [f"{word}: {' '.join(str(n) for n, flag in flags.items() if flag == word)}" for word in {*flags.values()}]
    return Group(heading, Text(key, "dim"), Text("   ".join(sorted(listed)), "bold red"), *rows)


def _percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.0%}"


def _memory_colour(share: float | None) -> str:
    if share is None:
        return "dim"
    if share > 0.98:
        return "red"
    return "yellow" if share > 0.9 else "green"


def _meter(label: str, share: float | None, width: int, colour: str, detail: str = "") -> Text:
    return Text.assemble((f"{label:>7} ", "dim"), bar(share, width, colour), f" {_percent(share):>4} {detail}")


def _in_full(number: int, host: HostSample | None, flag: str, width: int) -> list[Text]:
    name = Text.assemble("\n", (f"host{number}", "bold"), " ")
    if host is None:
        return [name.append("has not reported", "red")]
    facts = [host.hostname, f"step {_seconds(host.step_seconds)}", f"data wait {_seconds(host.data_seconds)}"]
    name.append("  ".join([*facts, f"disk free {ABSENT if host.disk_free is None else size(host.disk_free)}"]))
    bar_width = min(max((width - 60) // 2, 4), 60)

    def row(label: str, owner: MemorySample, busy: float | None) -> Text:
        used = owner.memory_used
        total = owner.memory_total
        share = owner.memory_share
        amounts = f"{size(used)} of {size(total)}" if used is not None and total else "not reported"
        memory = _meter("memory", share, bar_width, _memory_colour(share), f"{amounts:<20}")
        return Text.assemble(f"  {label:<8}", memory, _meter("busy", busy, bar_width, "cyan"), no_wrap=True)

    chips = [row(f"chip {index}", chip, chip.utilization) for index, chip in enumerate(host.chips)]
    return [name.append(f"  {flag}", "bold red"), row("host", host, host.cpu), *chips]


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 0.0995:
        return f"{seconds * 1000:.{int(0 < seconds < 0.00995)}f}ms"
    if seconds < 9.995:
        return f"{seconds:.2f}s"
    return f"{seconds:.1f}s" if seconds < 99.95 else f"{seconds:.0f}s"


def _in_brief(number: int, host: HostSample | None, flag: str, digits: int, is_wide: bool) -> Text:
    def level(share: float | None, colour: str) -> tuple[str, str]:
        if is_wide:
            return f"{_percent(share).rstrip('%'):>4}", colour
        return ABSENT if share is None else _RAMP[min(int(share * len(_RAMP)), len(_RAMP) - 1)], colour

    label = (f"{number:>{digits}}", "bold reverse red" if flag or not host else "bold")
    if host is None:
        return Text.assemble(label, ("? no report", "red"))
    memory = [level(chip.memory_share, _memory_colour(chip.memory_share)) for chip in host.chips]
    busy = [level(chip.utilization, "cyan") for chip in host.chips]
    sign = {"slow": "*", "silent": "?", "": " "}[flag]
    step = (_seconds(host.step_seconds), "bold red" if flag else "")
    gap = "  " if is_wide else " "
    return Text.assemble(label, (sign, "bold red"), *memory, gap, *busy, gap, step)


def _tiled(cells: Sequence[Text], width: int) -> list[Text]:
    widest = max(map(len, cells))
    across = max(1, (width + 1) // (widest + 1))
    across = 2 ** int(math.log2(across))  # Pods come in powers of two, so the rows come out even.
    for cell in cells:
        cell.pad_right(widest - len(cell))
    gap = Text(" " * min(6, (width - across * widest) // max(across - 1, 1)))
    return [gap.join(cells[start : start + across]) for start in range(0, len(cells), across)]
