"""Defines the base of the wizards that pick a model, ask for options, and then run one command."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar, Generic, TypeVar

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.screen import Screen

from maxdeck.engine.config.sources import without_secrets
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.launch.tasks import Task, TaskStatus, command_text, start_task
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.text import duration, one_line
from maxdeck.tui.app import app_of
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import TASK_STYLES
from maxdeck.tui.render.wizards import described
from maxdeck.tui.screens.dialogs import Confirm
from maxdeck.tui.screens.job_pickers import catalog_items, model_picker
from maxdeck.tui.screens.pickers import Item
from maxdeck.tui.screens.task import wait_for_task
from maxdeck.tui.widgets.drawing import Drawing, Page
from maxdeck.tui.widgets.form import Field, Form, FormHelp
from maxdeck.tui.widgets.key_hints import KeyHints

MODEL, OPTIONS, RUN = range(3)
Source = TypeVar("Source")
Panel = tuple[str, RenderableType]  # With its title.


class Wizard(Screen[None], Generic[Source]):
    """Goes through three steps, with Esc for back and Ctrl-S or the button for forward. Answers are kept both ways.

    A subclass says how to read the model, which options there are, what runs, and what its two panels show.
    """

    NAME: ClassVar[str]
    VERB: ClassVar[str]  # It labels the last step, and the button that starts it.
    MODEL_HELP: ClassVar[str]
    MODEL_SOURCES: ClassVar[tuple[str, ...]]  # Those of the model catalog that it offers.
    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    Wizard #steps { height: 1; padding: 0 1; }
    Wizard Form, Wizard #summary, Wizard #source {
        border: round $foreground 25%; border-title-color: $foreground; border-subtitle-color: $foreground;
        &:ansi { border: round ansi_bright_black; }
    }
    Wizard Form { border: round $primary; &:ansi { border: round ansi_blue; } }
    Wizard #summary, Wizard #source { padding: 0 0 0 1; scrollbar-background: $background; }
    Wizard #body { height: 1fr; }
    Wizard #first { height: auto; }
    Wizard #summary { display: none; height: auto; max-height: 13; }
    Wizard #source { height: 1fr; }
    Wizard.running #summary { display: block; }
    Wizard.running Form, Wizard.running FormHelp { display: none; }
    Wizard.wide.tall #body { layout: horizontal; }
    Wizard.wide.tall #first, Wizard.wide.tall #source { width: 1fr; height: 100%; }
    Wizard.wide.tall #summary { display: block; height: 1fr; max-height: 100%; }
    Wizard #command { height: auto; max-height: 3; padding: 0 1; }
    """
    BINDINGS = [
        Binding("escape", "back", "back"),
        Binding("ctrl+s", "forward", "forward", priority=True, tooltip="Go to the next step"),
        Binding("enter", "close", "close"),
        Binding("r", "again", "run again"),
        Binding("X", "cancel", "cancel"),
        Binding("pagedown", "page(1)", "scroll", key_display="PgDn", priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
    ]

    def __init__(self, model: str = "") -> None:
        super().__init__()
        self.model = model
        self.source: Source | None = None
        self.answers: dict[str, str] = {}
        self.step = MODEL
        self.status: TaskStatus | None = None
        self._followed: Task | None = None
        self._first_step = OPTIONS if model else MODEL
        self._is_busy = False
        self._known: list[Item] = []
        self._help_line = FormHelp()

    # What a subclass defines.

    @abstractmethod
    def read_source(self, model: str) -> Source:
        """Reads the model's metadata, or raises an InputError. It runs in a thread."""

    @abstractmethod
    def option_fields(self, source: Source) -> Iterable[Field]:
        """Returns the second step's fields, which may depend on `self.answers`."""

    @abstractmethod
    def option_errors(self, source: Source) -> dict[str, str]:
        """Returns a message for each field whose answer is wrong. It runs in a thread."""

    @abstractmethod
    def arguments(self, source: Source) -> list[str]:
        """Returns the arguments of the command that the answers come to."""

    @abstractmethod
    def summary(self) -> Panel:
        """Returns the short panel: advice while there is a form, and then the command's progress."""

    @abstractmethod
    def details(self) -> Panel:
        """Returns the panel that scrolls."""

    # The steps.

    def compose(self) -> ComposeResult:
        """Yields the line of steps, the form, the two panels and the command."""
        self.form = Form(self._fields(), self._help_line)
        summary = Page(id="summary")
        details = Page(id="source")
        summary.can_focus = details.can_focus = False
        yield Drawing(id="steps")
        yield Container(Container(self.form, summary, id="first"), details, id="body")
        yield self._help_line
        yield Drawing(id="command")
        yield KeyHints()

    def on_mount(self) -> None:
        """Shows the first step, and goes past it if the model was given."""
        self.form.focus_field("model")
        self.draw()
        self.run_worker(self._find_models())
        if self.model:
            self.on_form_pressed()

    async def _find_models(self) -> None:
        with suppress(InputError):
            self._known = await in_background(partial(catalog_items, app_of(self).directory, self.MODEL_SOURCES))
            self.call_later(self.draw)

    def known_models(self) -> RenderableType:
        """Renders the models that the first step's picker lists, for that step's panel."""
        if not self._known:
            return Text()
        return Group(Text("\nEnter lists these, and folders:", "bold"), described(dict(x[:2] for x in self._known)))

    def _fields(self) -> list[Field]:
        if self.step == MODEL or self.source is None:
            picker = partial(model_picker, runs_directory=app_of(self).directory, sources=self.MODEL_SOURCES)
            model = Field("model", "model", self.MODEL_HELP, self.model, "Enter to browse", picker=picker)
            return [model, Field("next", "Next", "Read the model's config.", is_button=True)]
        return [*self.option_fields(self.source), Field("run", self.VERB, "Run the command below.", is_button=True)]

    async def _go_to(self, step: int) -> None:
        self.step = step
        self.set_class(step == RUN, "running")
        if step == RUN:
            self.set_focus(None)
        else:
            self.status = None
            await self._follow_answers()
            self.form.set_errors({})
            self.form.focus_field(next(iter(self.form.values)))
        self.query_one("#source").scroll_home(animate=False)
        self.refresh_bindings()
        self.draw()

    async def _follow_answers(self) -> None:
        """Shows the fields that follow from the answers. A field that appears brings an answer, so it repeats."""
        while True:
            await self.form.set_fields(self._fields())
            if self.form.values == self.answers:
                return
            self.answers = self.form.values

    async def on_form_changed(self) -> None:
        """Updates the fields and the command."""
        if self.step != RUN:
            self.form.set_errors({})
            await self._follow_answers()
            self.draw()

    def on_form_pressed(self) -> None:
        """Goes forward, unless that has already begun."""
        if not self._is_busy and self.step != RUN:
            self._is_busy = True
            self.run_worker(self._forward(), group="forward")

    async def _forward(self) -> None:
        self.form.border_subtitle = "reading..."
        try:
            errors = await (self._open_model() if self.step == MODEL else self._start())
        finally:
            self._is_busy = False
            self.form.border_subtitle = None
        if errors:
            self.form.set_errors({name: without_tokens(text) for name, text in errors.items()})
            self.form.focus_field(next(iter(errors)))

    async def _open_model(self) -> dict[str, str]:
        model = self.form.values["model"]
        try:
            if not model:
                raise InputError("Name a model, or press Enter to pick one.")
            self.source = await in_background(partial(self.read_source, model))
        except Exception as error:  # A damaged file raises what its reader likes, and must not end the app.
            self._first_step = MODEL
            return {"model": str(error) if isinstance(error, InputError) else first_line(error)}
        self.model = model
        await self._go_to(OPTIONS)
        return {}

    async def _start(self) -> dict[str, str]:
        assert self.source is not None
        await self._follow_answers()
        first_field = next(iter(self.answers))
        if app_of(self).display_options.is_readonly:
            return {first_field: "Nothing can be written with --readonly."}
        for name, answer in self.answers.items():
            public = " ".join(without_secrets(answer.split())[0])
            if without_tokens(public) != public:
                return {name: "This holds an access token, which would be stored with the task. Set HF_TOKEN instead."}
        if errors := await in_background(partial(self.option_errors, self.source)):
            return errors
        title = f"{self.VERB} {self.model}"
        try:
            self._followed = await in_background(partial(start_task, self.arguments(self.source), title))
        except InputError as error:
            return {first_field: str(error)}
        self.status = await in_background(self._followed.read)
        await self._go_to(RUN)
        # Updates go through the message queue, which closes before the widgets that they draw are removed.
        self.run_worker(wait_for_task(self._followed, partial(self.call_later, self._take_status)))
        return {}

    def _take_status(self, status: TaskStatus) -> None:
        # The title shows whole seconds, so that most polls change nothing.
        shown = replace(status, seconds=int(status.seconds))
        if self.step == RUN and shown != self.status:
            self.status = shown
            self.draw()
        if status.state != "running":
            self.refresh_bindings()

    @property
    def is_task_running(self) -> bool:
        """Returns whether the command has been started from this step, and has not ended."""
        return self.status is not None and self.status.state == "running"

    @property
    def is_roomy(self) -> bool:
        """Returns whether the panels are side by side, each with the screen's full height."""
        return self.has_class("wide", "tall")

    def draw(self) -> None:
        """Redraws the line of steps, the panels and the command."""
        steps = Text.assemble((self.NAME, "bold"), "  ")
        for step, name in enumerate(("Model", "Options", self.VERB)):
            steps.append(" > " if step else "", "dim")
            steps.append(f" {step + 1} {name} ", "bold reverse" if step == self.step else "dim")
        if self.status:
            steps.append(f"   {self.status.state}", TASK_STYLES[self.status.state])
            steps.append(f" {duration(self.status.seconds)}")
        self.query_one("#steps", Drawing).show(lambda *_: steps)
        self.form.border_title = Text(one_line(self.model)) if self.step == OPTIONS else "Model"
        for name, panel in (("#summary", self.summary), ("#source", self.details)):
            page = self.query_one(name, Page)
            page.show(partial(self._draw_panel, page, panel))
        command = Text()
        if self._followed and self.step == RUN:
            command = Text(f"$ {self._followed.command}", "cyan")
        elif self.source is not None and self.step == OPTIONS:
            command = Text(f"$ {command_text(without_secrets(self.arguments(self.source))[0])}", "cyan")
        self.query_one("#command", Drawing).show(lambda *_: command)

    def _draw_panel(self, page: Page, panel: Callable[[], Panel], _width: int, _height: int) -> RenderableType:
        title, content = panel()
        if page.border_title != title:
            page.border_title = title
        return Padding(content, (0, 1, 0, 0))  # It keeps the text off the scroll bar.

    # Actions.

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers each action only on the steps to which it applies."""
        has_ended = self.status is not None and not self.is_task_running
        return {
            "forward": self.step != RUN,
            "close": has_ended,
            "again": has_ended and self.status is not None and self.status.state != "done",
            "cancel": self.is_task_running,
        }.get(action, True)

    async def action_forward(self) -> None:
        """Presses the form's button."""
        await self.form.action_submit()

    async def action_back(self) -> None:
        """Goes back one step. It leaves from the first, and from a running command, which goes on as a task."""
        if self.step <= self._first_step or self.is_task_running:
            if self.is_task_running:
                self.app.notify("The command goes on, in the task list.")
            self.dismiss()
        else:
            self.workers.cancel_group(self, "forward")
            await self._go_to(self.step - 1)

    def action_close(self) -> None:
        """Leaves the wizard."""
        self.dismiss()

    async def action_again(self) -> None:
        """Runs the command again, such as after a file was fixed."""
        await self._go_to(OPTIONS)
        self.on_form_pressed()

    def action_cancel(self) -> None:
        """Ends the command, once the user has confirmed."""
        if task := self._followed:
            question = Confirm(f"Cancel this task: {task.title}?")
            self.app.push_screen(question, lambda is_confirmed: task.cancel() if is_confirmed else None)

    def action_page(self, direction: int) -> None:
        """Scrolls both panels."""
        for page in self.query(Page):
            page.scroll_relative(y=direction * max(1, page.size.height - 1), animate=False)
