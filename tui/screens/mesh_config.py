"""Defines the last screen of the mesh wizard, which shows the chosen plan's config and writes it."""

import shlex
from contextlib import suppress
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Vertical
from textual.screen import Screen

from maxdeck.engine.config.sources import with_settings
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.hardware import find_slice
from maxdeck.engine.plan.plan_file import PlanFile
from maxdeck.engine.plan.ranking import Ranking, next_commands
from maxdeck.engine.program import path_argument
from maxdeck.engine.text import one_line, printable
from maxdeck.tui.app import app_of
from maxdeck.tui.mesh_client import PlanInputs
from maxdeck.tui.render import meshes
from maxdeck.tui.render.status import continued
from maxdeck.tui.widgets.drawing import Drawing, Page
from maxdeck.tui.widgets.form import Field, Form
from maxdeck.tui.widgets.key_hints import KeyHints


class MeshConfig(Screen[None]):
    """Shows the keys of one plan, and writes them to a new file or into the job's own config."""

    DEFAULT_CSS = """
    MeshConfig #keys { height: 1fr; }
    MeshConfig #outcome { height: auto; padding: 0 1; }
    MeshConfig #plan { display: none; height: 19; layout: horizontal; }
    MeshConfig.wide.tall #plan { display: block; }
    MeshConfig #estimates { width: 72; padding: 0 1; }
    MeshConfig #mesh { width: 1fr; padding: 0 1; }
    """
    BINDINGS = [
        Binding("ctrl+s", "write", "write", priority=True),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, inputs: PlanInputs, ranking: Ranking, index: int) -> None:
        super().__init__()
        self._file = PlanFile(inputs.job_arguments())
        self._ranking = ranking
        self._plan = ranking.candidates[index]
        self._written: Path | None = None

    def compose(self) -> ComposeResult:
        """Yields the plan's panels, its keys, the file's name and the outcome."""
        about = "A new file extends the job's config. The job's own config is edited in place, and keeps its comments."
        fields = [Field("file", "Write to", about, self._file.suggested_name())]
        fields.append(Field("write", "Write the config", about, is_button=True))
        keys = Page(id="keys", classes="panel")
        keys.can_focus = False
        yield Container(Drawing(id="estimates", classes="panel"), Drawing(id="mesh", classes="panel"), id="plan")
        yield Vertical(keys, Form(fields), Drawing(id="outcome"))
        yield KeyHints()

    def on_mount(self) -> None:
        """Draws the plan, and puts the focus on the file's name."""
        ranking = self._ranking
        plan = self._plan
        estimates = self.query_one("#estimates", Drawing)
        estimates.border_title = meshes.memory_title(ranking, plan)
        estimates.show(lambda width, height: meshes.estimates(ranking, plan, width, height))
        mesh = self.query_one("#mesh", Drawing)
        mesh.border_title = f"The mesh of {ranking.devices:,} device(s)"
        mesh.show(lambda width, height: meshes.mesh_picture(ranking, plan, width, height))
        self.query_one("#keys").border_title = Text(f"The keys for {plan.mesh} on {ranking.hardware}")
        if not plan.fits:
            warning = Text("By the estimate, this plan does not fit.", "bold red")
            self.query_one("#outcome", Drawing).show(lambda *_: warning)
        self.query_one(Form).focus_field("file")
        self._draw_keys()

    def on_form_changed(self) -> None:
        """Shows the keys for the new file name."""
        self.query_one(Form).set_errors({})
        self._draw_keys()

    async def action_write(self) -> None:
        """Presses the form's button."""
        await self.query_one(Form).action_submit()

    def on_form_pressed(self) -> None:
        """Writes the config, and shows the commands that come next."""
        form = self.query_one(Form)
        try:
            if app_of(self).display_options.is_readonly:
                raise InputError("--readonly is on, so nothing is written. Copy the keys, or start without it.")
            if self._written is None or Path(form.values["file"]) != self._written:
                path = self._file.writable(form.values["file"])
                self._file.write(path, self._plan.settings)
                self._written = path
        except (InputError, OSError) as error:
            form.set_errors({"file": one_line(error)})
            form.focus_field("file")
            return
        self.query_one("#outcome", Drawing).show(lambda width, _: self._outcome(width))

    def _draw_keys(self) -> None:
        path = Path("new.yml")
        with suppress(InputError, OSError):
            path = self._file.writable(self.query_one(Form).values["file"])
        text = Text(printable(with_settings("", self._file.settings(path, self._plan.settings)).rstrip()))
        text.highlight_regex(r"(?m)^[\w.]+:", "cyan")
        self.query_one("#keys", Page).show(lambda *_: text)

    def _outcome(self, width: int) -> RenderableType:
        word = printable(shlex.quote(path_argument(str(self._written))))
        commands = {"To run it:": f"maxdeck train {word}"}
        with suppress(InputError):  # A CPU is not in the chip table.
            commands = next_commands(find_slice(self._ranking.hardware), word)
        lines = [Text(f"Wrote {one_line(self._written)}.", "bold green")]
        for purpose, command in commands.items():
            lines += [Text(purpose), Text(continued(command, width), "cyan")]
        return Group(*lines)
