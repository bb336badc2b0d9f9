"""Defines the screen that sets up a job, previews it while the user types, and starts it."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.screen import Screen

from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.job_draft import OUTPUT_KEY, JobDraft
from maxdeck.engine.jobs.questions import JOBS, USUAL_JOB, answers_of
from maxdeck.engine.launch.tasks import TaskStatus, command_text, start_task
from maxdeck.engine.text import duration, one_line, printable
from maxdeck.tui.app import app_of
from maxdeck.tui.background import in_background
from maxdeck.tui.preview_client import PreviewClient, Update
from maxdeck.tui.render import job_preview
from maxdeck.tui.render.failures import failure_messages, problems
from maxdeck.tui.screens.dialogs import Confirm
from maxdeck.tui.screens.job_form import ADD_KEY, JobForm
from maxdeck.tui.screens.job_pickers import key_picker
from maxdeck.tui.screens.task import POLL_SECONDS, wait_for_task
from maxdeck.tui.widgets.drawing import Drawing, Page
from maxdeck.tui.widgets.form import Form, FormHelp, tail
from maxdeck.tui.widgets.key_hints import KeyHints


class NewJob(Screen[None]):
    """Shows a job's form beside its preview. Starting the job writes its config, and opens the monitor on it.

    `settings` are the keys of a run to clone, as far as they differ from the defaults.
    """

    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    NewJob > Horizontal { height: 1fr; }
    NewJob #left { width: 42; }
    NewJob.wide #left { width: 66; }
    NewJob Form, NewJob #config, NewJob #estimates, NewJob #data {
        border: round $foreground 25%; border-title-color: $foreground; border-subtitle-color: $foreground;
        &:ansi { border: round ansi_bright_black; }
    }
    NewJob Form { height: 1fr; &:focus-within { border: round $primary; } &:ansi { border: round ansi_blue; } }
    NewJob.tall Form { height: auto; max-height: 60%; }
    NewJob #config { display: none; height: 1fr; padding: 0 1; }
    NewJob.tall #config { display: block; }
    NewJob #estimates { height: auto; min-height: 5; padding: 0 1; }
    NewJob #data { width: 1fr; padding: 0 0 0 1; scrollbar-background: $background; }
    NewJob #command { height: auto; max-height: 3; padding: 0 1; }
    """
    BINDINGS = [
        Binding("ctrl+s", "submit", "start", priority=True, tooltip="Write the config and start the job"),
        Binding("ctrl+f", "add_key", "find key", priority=True, tooltip="Search all keys, and add one to the form"),
        Binding("ctrl+o", "write", "write only", tooltip="Write the config, and start nothing"),
        Binding("pagedown", "page(1)", "examples", key_display="PgDn", priority=True, tooltip="Scroll the examples"),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("escape", "back", "back"),
    ]

    def __init__(
        self,
        model: str = "",
        data: str = "",
        settings: Mapping[str, Any] | None = None,
        name: str = "",
        job: str = USUAL_JOB,
    ) -> None:
        super().__init__()
        self._answers, self._keys = answers_of(settings) if settings else ({"job": job}, {})
        self._answers |= {question: answer for question, answer in (("model", model), ("data", data)) if answer}
        self._is_clone = bool(settings)
        self._title = "Clone with edits" if settings else "New job"
        if checkpoint := (settings or {}).get("load_full_state_path"):
            self._title = f"Branch from {tail(one_line(checkpoint), 24)}"
        self._run_name = name
        # Updates go through the message queue, which closes before the widgets that they draw are removed.
        self._client = PreviewClient(partial(self.call_later, self._take_update))
        self._request: dict[str, str] | None = None
        self._preview: Update = {}  # It keeps the last request's parts until the next one replaces them.
        self._fresh: Update = {}
        self._stage = ""
        self._stage_began = 0.0
        self._refusal: list[str] = []
        self._is_starting = False
        self._is_edited = False

    def compose(self) -> ComposeResult:
        """Yields the form, the config and the estimates on the left, and the examples on the right."""
        directory = app_of(self).directory
        if directory.absolute() != Path("runs").absolute():
            self._keys.setdefault(OUTPUT_KEY, str(directory))
        help_line = FormHelp()
        self.form = JobForm(self._answers, self._keys, self._run_name, help_line, is_clone=self._is_clone)
        data = Page(id="data")
        data.can_focus = False
        with Horizontal():
            yield Vertical(self.form, Drawing(id="config"), Drawing(id="estimates"), id="left")
            yield data
        yield help_line
        yield Drawing(id="command")
        yield KeyHints()

    async def on_mount(self) -> None:
        """Starts the preview's process, and puts the focus on the first field that needs an answer."""
        self.form.border_title = Text(self._title)
        self._ticker = self.set_interval(0.5, self._draw_stage, pause=True)
        self.run_worker(self._client.run())
        self.form.focus_field("learning-rate" if self._is_clone else "job")
        await self._follow_form("model")

    async def on_form_changed(self, event: Form.Changed) -> None:
        """Updates the fields and the preview."""
        self._is_edited = True
        self._refusal = []
        await self._follow_form(event.name)

    def on_form_moved(self) -> None:
        """Previews a remote name, and checks the answer, of the field that the user has left."""
        self._ask_for_preview()

    def on_form_pressed(self, event: Form.Pressed) -> None:
        """Runs a button's action."""
        (self.action_add_key if event.name == ADD_KEY else self._on_start)()

    async def _follow_form(self, changed: str) -> None:
        values = self.form.values
        needs_weights = not JOBS[values["job"]].is_from_scratch
        if changed == "model" and needs_weights and not self.form.is_typing("model") and self.form.has_preset:
            self.form.set_value("job", next(name for name, job in JOBS.items() if job.is_from_scratch))
            self.notify(f"{values['model']} is a preset, which has no weights, so the job is pretraining.")
        await self.form.update_fields()
        self._ask_for_preview()

    # The preview.

    def _ask_for_preview(self) -> None:
        request = self._request if self.form.has_bad_answer else self.form.preview_request()
        if request != self._request:
            self._request = request
            self._fresh = {}
            self._client.ask(request)
            if request is None:
                self._preview = {}
            self._set_stage("starting the preview" if request else "")
        self._draw()

    def _take_update(self, update: Update) -> None:
        self._fresh |= update
        self._preview = self._fresh if "done" in update else self._preview | update
        if "stage" in update or "done" in update:
            self._set_stage(update.get("stage", ""))
        self._draw()

    def _set_stage(self, stage: str) -> None:
        if not self._stage:
            self._stage_began = time.monotonic()
        self._stage = stage
        (self._ticker.resume if stage else self._ticker.pause)()
        self._draw_stage()

    def _draw_stage(self) -> None:
        seconds = time.monotonic() - self._stage_began
        waited = f", {duration(seconds)}" if seconds >= 1 else ""
        self.query_one("#data").border_subtitle = Text(self._stage + waited) if self._stage else None

    def _draw(self) -> None:
        draft = self.form.draft
        self.form.show_problems(self._fresh.get("problems", []))
        found = self._preview.get("problems", [])
        page = self.query_one("#data", Page)
        has_examples = self._preview.get("data", {}).get("examples") and not (found or self._refusal)
        page.border_title = f"Examples: {job_preview.LEARNED_MARK} marks the loss" if has_examples else "Examples"
        page.show(partial(self._data_page, draft, found))
        plan = self._preview.get("plan")
        estimates = self.query_one("#estimates", Drawing)
        estimates.border_title = Text(f"Estimates for {plan['hardware']}" if plan else "Estimates")
        estimates.show(self._estimates)
        config = self.query_one("#config", Drawing)
        config.border_title = Text(one_line(draft.file))
        config.show(partial(_config_lines, self.form.config_or_nothing(has_comments=False)))
        if not self._is_starting:
            self._show_command(Text(f"$ {command_text(self.form.arguments())}", "cyan"))

    def _data_page(self, draft: JobDraft, found: list[str], width: int, height: int) -> RenderableType:
        if self._refusal:
            return problems("The job did not start.", self._refusal)
        if found:
            return problems("There is a problem with this job.", found)
        if self._preview.get("data", {}).get("examples"):
            caveat = self._preview["plan"]["caveat"] if height > 30 else ""  # Tall screens show it with the time.
            notes = [note for note in self._preview.get("notes", []) if note != caveat]
            return job_preview.examples(self._preview["data"], notes, width, height)
        if self.form.is_naming_remote:
            return Text("Press Enter to look this name up.")
        if draft.answers.get("data"):
            return Text("Reading..." if self._stage else "There are no examples to show.", "dim")
        example = Text(JOBS[draft.answers["job"]].row, "dim")
        return Group(Text("Pick the data to see its rows as the model will. A row looks like this:\n"), example)

    def _estimates(self, width: int, _height: int) -> RenderableType:
        if "plan" not in self._preview:
            return Text("The memory of each chip, and the time for your data, will appear here.", "dim")
        # The last request's steps are for another batch, so they do not go with a new plan.
        steps = (self._fresh if "plan" in self._fresh else self._preview).get("data", {}).get("steps")
        return job_preview.estimates(self._preview["plan"], steps, width, is_detailed=self.has_class("tall"))

    def _show_command(self, text: Text) -> None:
        self.query_one("#command", Drawing).show(lambda *_: text, key=text)

    # Actions.

    def action_page(self, direction: int) -> None:
        """Scrolls the examples."""
        page = self.query_one("#data", Page)
        page.scroll_relative(y=direction * (page.size.height - 1), animate=False)

    def action_add_key(self) -> None:
        """Searches the config keys, and adds the chosen one to the form."""

        async def add(key: str | None) -> None:
            if key:
                await self.form.add_key(key)

        self.app.push_screen(key_picker(), add)

    @property
    def unsaved_work(self) -> str:
        """Returns what leaving the screen would lose, if anything."""
        return "what you have entered" if self._is_edited and not self._is_starting else ""

    def action_back(self) -> None:
        """Leaves the screen. It asks first if that would lose what the user has entered."""
        if self.unsaved_work:
            self.app.push_screen(Confirm(f"Leave, and lose {self.unsaved_work}?"), self._leave)
        else:
            self._leave(True)

    def _leave(self, is_confirmed: bool | None) -> None:
        if is_confirmed:
            self.dismiss()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Hides the actions that write, with --readonly."""
        return action not in ("submit", "write") or not app_of(self).display_options.is_readonly

    def action_write(self) -> None:
        """Writes the config, and leaves the screen."""
        self.run_worker(self._write_and_leave())

    async def action_submit(self) -> None:
        """Presses the form's Start button."""
        await self.form.action_submit()

    def _on_start(self) -> None:
        if app_of(self).display_options.is_readonly:
            self.notify("Jobs cannot be started with --readonly.", severity="warning")
        else:
            self.run_worker(self._start())

    async def _written(self, draft: JobDraft) -> bool:
        try:
            await in_background(draft.write)
        except InputError as error:
            self._refuse([*error.problems])
            return False
        return True

    async def _write_and_leave(self) -> None:
        draft = self.form.draft.with_fixed_name()
        command = command_text(self.form.arguments())
        if not self._is_starting and self.form.validate() and await self._written(draft):
            self.app.notify(printable(f"Wrote {draft.file}. To start it: {command}"), timeout=20, markup=False)
            self.dismiss()

    async def _start(self) -> None:
        if self._is_starting or not self.form.validate():
            return
        draft = self.form.draft.with_fixed_name()
        arguments = self.form.arguments()
        self._is_starting = True
        try:
            question = f"Submit this job to {draft.remote_hardware}?\n\n{command_text(arguments)}"
            is_wanted = not draft.remote_hardware or await self.app.push_screen_wait(Confirm(question))
            if is_wanted and await self._written(draft):
                await self._launch(draft, arguments)
        finally:
            self._is_starting = False
        if self.is_current:
            self._draw()

    async def _launch(self, draft: JobDraft, arguments: list[str]) -> None:
        """Runs the command. If the job refuses to start, its config is removed, so that the name is free again."""

        def show(status: TaskStatus) -> None:
            if status.state == "running":
                doing = (draft.remote_hardware and status.progress) or task.command  # A launch may wait in a queue.
                self._show_command(Text.assemble((f"Starting, {duration(status.seconds)}: ", "bold"), doing))

        self._show_command(Text("Starting...", "bold"))
        try:
            task = await in_background(partial(start_task, arguments, f"Start {draft.name}"))
            status = await wait_for_task(task, partial(self.call_later, show))
            refusal = [] if status.state == "done" else failure_messages(status)
        except InputError as error:
            refusal = [*error.problems]
        if refusal:
            await in_background(draft.remove_if_unstarted)
            self._refuse(refusal)
            return
        while not self.is_active:  # The user has opened a picker meanwhile.
            await asyncio.sleep(POLL_SECONDS)
        app_of(self).show_runs([draft.run], replace=True)

    def _refuse(self, messages: list[str]) -> None:
        self._refusal = messages
        self.query_one("#data", Page).scroll_home(animate=False)
        self._draw()


def _config_lines(text: str, _width: int, height: int) -> RenderableType:
    lines = printable(text).splitlines()
    if len(lines) > height:
        lines[height - 1 :] = [f"# and {len(lines) - height + 1} more lines"]
    return Text("\n".join(lines), "dim", overflow="ellipsis", no_wrap=True)
