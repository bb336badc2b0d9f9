"""Defines `maxdeck chat`."""

import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from maxdeck.cli.options import (
    AudioFiles,
    Images,
    MinP,
    Model,
    RepetitionPenalty,
    Seed,
    Temperature,
    TopK,
    TopP,
    Videos,
    check_sampling,
    parse_overrides,
    read_attachments,
    with_multimodal_for,
)
from maxdeck.cli.output import print_json, say, tell
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.model_config import MEDIA_KEYS, TEMPLATE_KEYS, decoder_keys, inference_config
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.train.signals import deferred_signals, quit_now
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.engine.data.chat.attachments import Attachment
    from maxdeck.engine.infer.chat.reply_parser import ParsedReply
    from maxdeck.engine.infer.conversation import Conversation, Turn

Show = Callable[[Sequence["Conversation"], Sequence["ParsedReply"]], None]
_PARTIAL_SECONDS = 0.1
_HELP = (
    "/new clears the conversation, and /undo removes its last turn. /save FILE appends it to a JSONL file. /image, "
    "/video or /audio FILE attaches a file to your next message. /result TEXT answers a tool call. /quit or Ctrl-D "
    "exits."
)


def chat(
    model: Model,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[OTHER] [key=value ...]", help="A second MODEL, then config keys.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    tools: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A JSON list of tools, in OpenAI's format. You type their results."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The maximum length of an answer, in tokens.")] = 1024,
    temperature: Temperature = 0.7,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = 0,
    images: Images = None,
    videos: Videos = None,
    sounds: AudioFiles = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON event per line, as answers grow.")] = False,
) -> None:
    """Chat with a model, or with two models side by side.

    When the input is a pipe, each line is one user message.

    Examples:
      maxdeck chat HuggingFaceTB/SmolLM2-135M-Instruct
      # Compare a run with a published model
      maxdeck chat mine HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."
    """
    from maxdeck.engine.config.sources import split_arguments
    from maxdeck.engine.infer.chat.tools import read_tools

    arguments = arguments or []
    names = [model, *filter(None, [split_arguments(arguments[:1])[0]])]
    keys = parse_overrides(arguments[len(names) - 1 :], "Two models can be compared, and no more.")
    pending_media = read_attachments(image=images, video=videos, audio=sounds)
    offered = [] if tools is None else read_tools(local_path(tools))
    keys = with_multimodal_for(pending_media, keys)
    used_keys = (*decoder_keys(), *TEMPLATE_KEYS, *MEDIA_KEYS, "max_target_length")
    configs = [inference_config(name, keys, used_keys) for name in names]
    settings = (temperature, top_k, top_p, min_p, repetition_penalty)
    check_sampling(*settings, seed)
    from maxdeck.engine.parallel.devices import open_devices

    with working("loading"):
        devices = open_devices(configs[0].hardware)
        conversations = []
        from maxdeck.engine.data.media.placeholders import MediaReader
        from maxdeck.engine.infer.chat.chat_format import ChatFormat, ChatOptions
        from maxdeck.engine.infer.conversation import Conversation
        from maxdeck.engine.infer.decoding import open_decoder
        from maxdeck.engine.infer.loading import required_tokenizer
        from maxdeck.engine.infer.prompts import NO_TEMPLATE
        from maxdeck.engine.infer.requests import GenerationRequest
        from maxdeck.engine.infer.sampler import Sampling

        template = GenerationRequest((), max_new_tokens, Sampling(*settings), seed=seed)
        opening = [] if system is None else [{"role": "system", "content": _clean_text(system)}]
        options = ChatOptions(offered)
        for name, config in zip(names, configs, strict=True):
            tokenizer = required_tokenizer(config)
            ChatFormat(MediaReader((), tokenizer, config.data), ()).syntax_for(options)  # Before the weights load.
            decoding = open_decoder(config, devices, tokenizer, most_slots=1)
            conversations.append(Conversation(name, config, decoding, tokenizer, template, opening, options))
            if not tokenizer.has_chat_template:
                notice(f"{name}: {NO_TEMPLATE}")
    is_live = is_interactive() and sys.stdout.isatty() and not as_json
    show = _print_events if as_json else _stream if is_live else _print_whole
    if as_json:
        print_json({"type": "ready"})
    lines = _typed_lines() if is_live else map(_unwrapped, _piped_lines()) if as_json else _piped_lines()
    for line in filter(None, map(_clean_text, lines)):
        if line in ("/quit", "/exit"):
            return
        try:
            if not _run_slash_command(line, conversations, pending_media, show):
                media = pending_media
                pending_media = []
                _answer([x.with_question(x.with_media(line, media)) for x in conversations], conversations, show)
        except InputError as error:
            if not is_live and not as_json:
                raise
            tell("error:", str(error), "bold red")
        if is_live and len(conversations) == 1 and (calls := conversations[0].unanswered_calls):
            tell("chat:", f"Type /result and what {calls[0]['function']['name']} returned.", "dim")
        if as_json:
            print_json({"type": "ready"})


def _clean_text(text: str) -> str:
    return text.encode(errors="replace").decode().strip()


def _piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer)


def _unwrapped(line: str) -> str:
    """Returns the text in {"message": TEXT}, which can have several lines. Any other line is its own text."""
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"message": str(text)}:
                return text
    return line


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession

    tell("chat:", f"Ctrl-C stops an answer. {_HELP}", "dim")
    session = PromptSession[str]([("bold", "> ")])
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt(handle_sigint=False)


def _run_slash_command(
    line: str, conversations: Sequence["Conversation"], pending_media: list["Attachment"], show: Show
) -> bool:
    """Runs a slash command. Returns False if the line is an ordinary message."""
    match line.split(maxsplit=1):
        case ["/new" | "/undo" as command]:
            for conversation in conversations:
                del conversation.turns[0 if command == "/new" else -1 :]
        case ["/result", text]:
            _take_result(text, conversations, show)
        case ["/save", file]:
            _save(file, conversations)
        case ["/image" | "/video" | "/audio" as command, file]:
            pending_media += read_attachments(**{command[1:]: [file]})
        case [word] if word.startswith("/") and word[1:].isalpha():
            tell("chat:", _HELP, "dim")
        case _:
            return False
    return True


def _save(file: str, conversations: Sequence["Conversation"]) -> None:
    if not file.endswith(".jsonl"):
        raise InputError("/save adds a row to a file whose name ends in .jsonl.")
    tools = [tool.definition() for tool in conversations[0].options.tools]
    chats = ({"model": x.name, "messages": x.messages()} | ({"tools": tools} if tools else {}) for x in conversations)
    rows = (json.dumps(each, ensure_ascii=False) + "\n" for each in chats)
    try:
        with local_path(file).open("a+b") as saved:
            saved.seek(max(0, saved.tell() - 1))
            separator = b"" if saved.read() in (b"", b"\n") else b"\n"
            saved.write(separator + "".join(rows).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    tell("chat:", f"Saved to {file}.", "dim")


def _take_result(text: str, conversations: Sequence["Conversation"], show: Show) -> None:
    """Gives a tool's result to the model, which goes on once all of its calls have one."""
    if len(conversations) > 1:
        raise InputError("Two models make different calls, so /result needs a chat with one model.")
    (conversation,) = conversations
    turns = conversation.with_result(text)
    if len(conversation.unanswered_calls) > 1:
        conversation.turns = turns
    else:
        _answer([turns], conversations, show)


def _answer(histories: Sequence[list["Turn"]], conversations: Sequence["Conversation"], show: Show) -> None:
    requests = [conversation.request(turns) for conversation, turns in zip(conversations, histories, strict=True)]
    answers = [conversation.submit(*request) for conversation, request in zip(conversations, requests, strict=True)]
    show(conversations, answers)
    for conversation, turns, answer in zip(conversations, histories, answers, strict=True):
        conversation.end_reply(turns, answer)


def _print_whole(conversations: Sequence["Conversation"], answers: Sequence["ParsedReply"]) -> None:
    for conversation, answer in zip(conversations, answers, strict=True):
        while not answer.reply.finish_reason:
            conversation.step()
        say(f"{conversation.name}: {answer.markdown()}" if len(conversations) > 1 else answer.markdown())


def _decode_until_interrupted(
    conversations: Sequence["Conversation"], answers: Sequence["ParsedReply"], on_step: Callable[[], None]
) -> int | None:
    """Decodes until all answers have ended or a signal comes, and returns that signal."""
    with deferred_signals() as stop:
        while not stop.signal_number and not all(answer.reply.finish_reason for answer in answers):
            for conversation in conversations:
                conversation.step()
            on_step()
    return stop.signal_number


def _quit_unless_interrupt(signal_number: int | None) -> None:
    if signal_number and signal_number != signal.SIGINT:  # Ctrl-C ends only the answer.
        quit_now(signal_number)


def _print_events(conversations: Sequence["Conversation"], answers: Sequence["ParsedReply"]) -> None:
    printed_at = -math.inf

    def print_partial() -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at > _PARTIAL_SECONDS:
            printed_at = time.monotonic()
            print_json({"type": "partial", "texts": [answer.markdown() for answer in answers]})

    _quit_unless_interrupt(_decode_until_interrupted(conversations, answers, print_partial))
    event = {
        "type": "answer",
        "texts": [answer.markdown() for answer in answers],
        "messages": [answer.message() for answer in answers],
        "tokens": [len(answer.reply.tokens) for answer in answers],
        "finish_reasons": [answer.finish_reason for answer in answers],
    }
    print_json(event)


def _stream(conversations: Sequence["Conversation"], answers: Sequence["ParsedReply"]) -> None:
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.spinner import Spinner

    from maxdeck.tui.render.chat import Tail, answer_note, side_by_side

    def whole() -> RenderableType:
        return side_by_side([x.name for x in conversations], [answer.markdown() for answer in answers])

    def so_far() -> RenderableType:
        return Tail(whole()) if any(answer.markdown() for answer in answers) else spinner

    console = Console(highlight=False, markup=False, emoji=False)
    spinner = Spinner("line")
    began = time.monotonic()
    with Live(console=console, get_renderable=so_far, transient=True, refresh_per_second=8):
        signal_number = _decode_until_interrupted(conversations, answers, lambda: None)
    console.print(whole())
    _quit_unless_interrupt(signal_number)
    tokens = [len(answer.reply.tokens) for answer in answers]
    console.print(answer_note(tokens, [x.finish_reason for x in answers], time.monotonic() - began), end="\n\n")
