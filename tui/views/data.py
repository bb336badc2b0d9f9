"""Defines the Data view."""

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from maxdeck.engine.data.readers.browsing import FoundData, field_names, find_data, first_rows
from maxdeck.engine.text import one_line, size
from maxdeck.tui.actions.commands import ask_and_run
from maxdeck.tui.actions.questions import Answers, Question
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import ago
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp

_SEARCH_SECONDS = 10
_TOKENIZER = Question("tokenizer", "A Hugging Face id, a model's folder, a run, or bytes.", "bytes", picks="model")
_KEYS = Question("more keys", "Any key=value, such as max_target_length=1024.")


class DataView(View[FoundData]):
    """Lists the data files below the working directory, and the other data that runs have trained on."""

    TITLE = "Data"
    SUMMARY = "Data files below this folder, and the data of runs"
    IF_EMPTY = "There are no data files in this folder, or in the two levels below it."

    def __init__(self, app: "DeckApp") -> None:
        super().__init__(app)
        self._found: list[FoundData] = []
        self._users: dict[str, list[str]] = {}
        self._searched_at: float | None = None
        self._rows_of: tuple[FoundData | None, list[str]] = (None, [])

    @property
    def status(self) -> str:
        """Says that the folder has not been searched yet."""
        return "searching" if self._searched_at is None else ""

    def rows(self) -> Sequence[FoundData]:
        """Returns the local data, newest first, and then the rest."""
        return self._found

    def key(self, row: FoundData) -> object:
        """Returns the path."""
        return row.path

    def columns(self) -> Sequence[Column[FoundData]]:
        """Returns the columns."""
        return [
            Column("path", lambda data: data.path, least_width=20),
            Column("format", lambda data: data.format or None, priority=1),
            Column(
                "size",
                lambda data: data.bytes,
                lambda data: "-" if data.bytes is None else size(data.bytes),
                priority=1,
                is_number=True,
            ),
            Column("files", lambda data: data.files or None, priority=3, is_number=True),
            Column("modified", lambda data: data.modified, lambda data: ago(data.modified), priority=2, is_number=True),
            Column("runs", lambda data: self._users.get(data.path), priority=4, least_width=12),
        ]

    async def follow(self, selected: FoundData | None) -> None:
        """Searches the folder again, if that is due."""
        await self.app.catalog.follow()
        if self._searched_at is not None and time.monotonic() - self._searched_at < _SEARCH_SECONDS:
            return
        self._users = {}
        for run in self.app.catalog.runs():
            if isinstance(path := run.setting("dataset_path"), str) and path:
                self._users.setdefault(path.removeprefix("./").rstrip("/"), []).append(run.entry.name)
        self._found = await in_background(partial(find_data, [*self._users]))
        self._searched_at = time.monotonic()

    async def load_details(self, row: FoundData) -> None:
        """Reads the first rows."""
        if self._rows_of[0] != row:
            self._rows_of = (row, await in_background(partial(first_rows, row)))

    def panels(self, row: FoundData | None) -> Sequence[Panel]:
        """Returns the first rows, as the file has them."""
        if row is None:
            return [text_panel("", "JSON Lines, CSV, Excel, Parquet, Arrow and plain text are listed here.")]
        read_for, rows = self._rows_of
        lines = [Text(one_line(line), no_wrap=True, overflow="ellipsis") for line in rows]
        content = Group(*lines) if read_for == row else Text("Reading...", "dim")
        return [text_panel(f"The start of {row.path}", content)]

    def actions(self, row: FoundData | None, marked: Sequence[FoundData]) -> Sequence[Action]:
        """Returns the actions on the data."""
        if row is None:
            return []
        output = Question("output", "A local folder for the tokens. Only text can be prepared.", "tokens")
        prepare = partial(self._ask, row, "prepare", output)
        return [
            Action("enter", "preview", "Show a batch as a model would see it", partial(self._ask, row, "preview")),
            Action("n", "new job", "Set up a job on it", partial(self._new_job, row), writes=True),
            Action("s", "statistics", "Count its documents and tokens", partial(self._ask, row, "stats")),
            Action("p", "prepare", "Tokenize text ahead of training", prepare, writes=True),
        ]

    async def _likely_job(self, data: FoundData) -> str:
        from maxdeck.engine.jobs.questions import likely_job

        await self.load_details(data)
        return likely_job(field_names(data, self._rows_of[1]))

    async def _new_job(self, data: FoundData) -> None:
        await self.app.open_wizard("new", data=data.path, job=await self._likely_job(data))

    async def _ask(self, data: FoundData, command: str, output: Question | None = None) -> None:
        """Asks for the options of `maxdeck data COMMAND`, and runs it."""
        from maxdeck.engine.jobs.questions import JOBS

        def arguments(answers: Answers) -> list[str]:
            template = JOBS[answers["job"]].template if "job" in answers else ""
            keys = [f"dataset_path={data.path}", f"tokenizer_path={answers['tokenizer']}", *_KEYS.words(answers)]
            destination = ["--output", answers["output"]] if output else []
            return ["data", command, *filter(None, [template]), *keys, *destination]

        jobs = {name: job.description for name, job in JOBS.items() if not job.is_from_scratch}
        first = output or Question(
            "job", "Read the rows as this job would.", await self._likely_job(data), choices=jobs
        )
        title = f"data {command}: {data.path}"
        await ask_and_run(self.app, title, [first, _TOKENIZER, _KEYS], arguments, shows_output=True)
