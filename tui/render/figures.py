"""Formats single values for display: a metric, an age, a share and a state. It is quick to import."""

import time

from rich.text import Text

from maxdeck.engine.text import duration, figure

ABSENT = "-"
TASK_STYLES = {"running": "cyan", "done": "green", "failed": "bold red", "cancelled": "yellow", "lost": "bold red"}
_STATES = {"training": "green", "done": "blue", "stopped": "blue"}
_STATES |= dict.fromkeys(("stalled", "crashed", "failed", "gone", "unreachable"), "red")
_SHARES = {"mfu", "chips/memory", "chips/utilization", "host/memory", "host/cpu"}
_SHARES |= {"accuracy", "pass_at_k", "majority", "cut_off", "equal_rewards"}
_LABELS = {
    "learning_rate": "lr",
    "grad_norm": "grad norm",
    "tokens_per_second": "tokens/s",
    "tflops_per_device": "TFLOP/s",
    "mfu": "MFU",
    "completion_tokens": "length",
    "kl": "KL",
    "chips/memory": "chip mem",
    "host/memory": "host mem",
    "chips/utilization": "chips busy",
    "host/cpu": "host CPU",
    "step_seconds": "step time, s",
    "data_seconds": "data wait, s",
    "rollout_seconds": "rollout time, s",
}


def metric_label(name: str) -> str:
    """Returns the short label of a metric, such as "lr" or "eval loss"."""
    if name.startswith("eval/"):
        return f"eval {metric_label(name.removeprefix('eval/'))}"
    return _LABELS.get(name, name)


def is_share(name: str) -> bool:
    """Returns whether a metric is a fraction, which is shown as a percentage."""
    return name.removeprefix("eval/") in _SHARES


def format_metric(name: str, value: float | None) -> str:
    """Formats a metric's value, or a dash for None."""
    if value is None:
        return ABSENT
    return f"{value:.1%}" if is_share(name) else figure(value)


def ago(moment: float | None) -> str:
    """Formats a Unix time as an age such as "3m ago", or a dash for None."""
    if not moment:
        return ABSENT
    seconds = time.time() - moment
    return "just now" if seconds < 60 else f"{duration(seconds).split()[0]} ago"


def bar(share: float | None, width: int, colour: str = "green") -> Text:
    """Renders a fraction as a horizontal bar, or blank space for None."""
    if share is None:
        return Text(" " * width)
    filled = round(min(max(share, 0), 1) * width)
    return Text.assemble(("━" * filled, colour), ("┄" * (width - filled), "dim"))


def state_style(state: str) -> str:
    """Returns the colour of a run's state."""
    return _STATES.get(state, "yellow")
