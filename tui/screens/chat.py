"""Defines the chat screen. It runs `maxdeck chat --json` as a child process, which ends with the screen."""

import asyncio
import json
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from maxdeck.engine.launch.tasks import command_text
from maxdeck.engine.program import PROGRAM
from maxdeck.engine.text import describe_exit, duration, one_line, printable
from maxdeck.tui.render.chat import answer_note, side_by_side
from maxdeck.tui.screens.dialogs import Confirm
from maxdeck.tui.widgets.drawing import Page
from maxdeck.tui.widgets.form import LineInput
from maxdeck.tui.widgets.key_hints import KeyHints

_MAX_LINE_BYTES = 2**24
_COMMANDS = "/new starts again, /undo removes the last turn, and /save FILE.jsonl keeps the chat as training data."


@dataclass
class _Turn:
    question: str
    texts: list[str] = field(default_factory=list)
    notes: list[Text] = field(default_factory=list)
    has_failed: bool = False


class _MessageInput(LineInput):
    """Takes a message. A pasted one keeps all of its lines."""

    def on_key(self, event: events.Key) -> None:
        if event.key == "enter":  # As a binding, it would act only after the keys that follow it.
            event.stop()
            self.post_message(self.Submitted(self, self.value))
            self.clear()

    def on_paste(self, event: events.Paste) -> None:
        event.stop()
        event.prevent_default()
        self.replace("\n".join(event.text.splitlines()), *self.selection)


class Chat(Screen[None]):
    """Chats with one model, or with two side by side."""

    DEFAULT_CSS = """
    Chat > Page { height: 1fr; }
    Chat > LineInput, Chat > LineInput:focus {
        height: 3 !important; padding: 0 1 !important; border: round $primary !important;
        &:ansi { border: round ansi_blue !important; }
    }
    """
    BINDINGS = [
        Binding("escape", "stop", "stop", priority=True),
        Binding("escape", "back", "back", priority=True),
        Binding("pageup", "page(-1)", "scroll", key_display="PgUp", priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    def __init__(self, models: Sequence[str]) -> None:
        super().__init__()
        self.models = models
        self._arguments = ["chat", *models]
        self._turns = [_Turn("")]  # The first holds the notices of loading.
        self._questions: asyncio.Queue[str] = asyncio.Queue()
        self._is_ready = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None
        self._state = "loading"
        self._state_began = time.monotonic()

    def compose(self) -> ComposeResult:
        """Yields the conversation, the line to type in, and the keys."""
        page = Page(classes="panel")
        page.can_focus = False
        yield page
        yield _MessageInput(placeholder="Type a message, and press Enter", select_on_focus=False)
        yield KeyHints()

    def on_mount(self) -> None:
        """Starts the child process."""
        self._clock = self.set_interval(1, self._draw_state)
        self._set_state("loading")
        self._draw()
        self.run_worker(self._converse())

    def on_input_submitted(self, event: LineInput.Submitted) -> None:
        """Queues a message. One that is typed while the model is busy is sent when it is ready."""
        message = event.value.strip()
        if message in ("/quit", "/exit"):
            self.dismiss()
        elif message:
            self._questions.put_nowait(message)
            self._draw_state()

    @property
    def unsaved_work(self) -> str:
        """Returns what leaving the screen would lose, if anything."""
        last = self._turns[-1]
        is_saved = last.question.startswith("/save ") and not last.has_failed
        return "this chat" if any(turn.texts for turn in self._turns) and not is_saved else ""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Gives Esc to the answer while one is being written."""
        is_answering = self._state in ("answering", "stopping")
        return {"stop": is_answering, "back": not is_answering}.get(action, True)

    def action_stop(self) -> None:
        """Stops the answer that is being written."""
        if self._state == "answering" and self._process:  # A second SIGINT would end the process.
            self._set_state("stopping")
            with suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGINT)

    def action_back(self) -> None:
        """Leaves the screen. It asks first if that would lose a conversation."""

        def leave(is_confirmed: bool | None) -> None:
            if is_confirmed:
                self.dismiss()

        if self.unsaved_work:
            self.app.push_screen(Confirm("Leave, and lose this chat? /save FILE.jsonl would keep it."), leave)
        else:
            leave(True)

    def action_page(self, direction: int) -> None:
        """Scrolls the conversation."""
        page = self.query_one(Page)
        page.scroll_relative(y=direction * (page.size.height - 1), animate=False)

    async def _converse(self) -> None:
        pipe = asyncio.subprocess.PIPE
        process = self._process = await asyncio.create_subprocess_exec(
            *PROGRAM, *self._arguments, "--json", stdin=pipe, stdout=pipe, stderr=pipe, limit=_MAX_LINE_BYTES
        )
        assert process.stdin and process.stdout and process.stderr
        sending = asyncio.create_task(self._send_questions(process.stdin))
        try:
            await asyncio.gather(self._read_events(process.stdout), self._read_notes(process.stderr))
            code = await process.wait()
        finally:
            sending.cancel()
            with suppress(ProcessLookupError):
                process.kill()  # It holds the accelerator, and has nothing to save.
            await process.wait()
        self._turns[-1].notes.append(Text(f"The chat {describe_exit(code)}. Esc goes back.", "bold red"))
        self._set_state("")
        self._draw()

    async def _send_questions(self, stream: asyncio.StreamWriter) -> None:
        while True:
            await self._is_ready.wait()
            question = await self._questions.get()
            self._is_ready.clear()
            if question == "/new":
                del self._turns[1:]
            elif question == "/undo":
                answered = [index for index, turn in enumerate(self._turns) if turn.texts]
                del self._turns[answered[-1] if answered else 1 :]
            else:
                self._turns.append(_Turn(question))
            self._set_state("reading the message")
            self._draw()
            self.query_one(Page).scroll_end(animate=False)
            stream.write(json.dumps({"message": question}).encode() + b"\n")

    async def _read_events(self, stream: asyncio.StreamReader) -> None:
        async for line in stream:
            with suppress(ValueError):  # A library's own output is no event.
                self._take(json.loads(line))

    def _take(self, event: dict[str, Any]) -> None:
        turn = self._turns[-1]
        if event["type"] == "ready":
            self._set_state("")
            self._is_ready.set()
            return
        turn.texts = event["texts"]
        if event["type"] == "answer":
            turn.notes.append(
                answer_note(event["tokens"], event["finish_reasons"], time.monotonic() - self._state_began)
            )
            self._state = "stopping"
        elif self._state not in ("answering", "stopping"):
            self._set_state("answering")  # Only now does the child take SIGINT as the end of an answer.
        self._draw()

    async def _read_notes(self, stream: asyncio.StreamReader) -> None:
        async for line in stream:
            text = one_line(line.decode(errors="replace"))
            turn = self._turns[-1]
            is_error = text.startswith("error: ")
            turn.has_failed |= is_error
            turn.notes.append(Text(text, "bold red" if is_error else "dim"))
            self._draw()

    def _set_state(self, state: str) -> None:
        self._state = state
        if state not in ("answering", "stopping"):
            self._state_began = time.monotonic()
        (self._clock.resume if state else self._clock.pause)()
        self._draw_state()
        self.refresh_bindings()

    def _draw_state(self) -> None:
        queued = f", {self._questions.qsize()} to send" if self._questions.qsize() else ""
        state = f"{self._state}, {duration(time.monotonic() - self._state_began)}{queued}" if self._state else "ready"
        has_ended = self._process is not None and self._process.returncode is not None
        self.query_one(Page).border_subtitle = "ended" if has_ended else state

    def _draw(self) -> None:
        page = self.query_one(Page)
        page.border_title = "Chat"
        page.is_following = page.is_vertical_scroll_end
        page.show(lambda *_: self._conversation())

    def _conversation(self) -> RenderableType:
        parts: list[RenderableType] = [Text(f"$ {command_text(self._arguments)}", "cyan"), Text(_COMMANDS, "dim")]
        for turn in self._turns:
            if turn.question:
                parts.append(Text(f"\n> {printable(turn.question)}", "bold"))
            if turn.texts:
                parts.append(side_by_side(self.models, turn.texts))
            parts += turn.notes
        return Group(*parts)
