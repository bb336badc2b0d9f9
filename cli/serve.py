"""Defines `maxdeck serve`."""

import ipaddress
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import Model, Overrides, parse_overrides
from maxdeck.cli.output import say, tell
from maxdeck.cli.progress import phases
from maxdeck.engine.errors import InputError, first_line, require_extra
from maxdeck.engine.infer.model_config import (
    HOST_KEYS,
    MEDIA_KEYS,
    TEMPLATE_KEYS,
    decoder_keys,
    found_model,
    inference_config,
)
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.formats.models import StoredModel
    from maxdeck.engine.serve.app import Service

_WARM_UP_LINE_SECONDS = 10


def serve(
    model: Model,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is all of them.")] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(envvar="MAXDECK_API_KEY", metavar="KEY", help="The bearer token that clients must send."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The model's id. Default: MODEL.")] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MODEL", help="A LoRA adapter of MODEL, which clients ask for as NAME. Repeatable."),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait for a KV-cache slot.")] = 256,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The maximum size of a request.")] = 2**21,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API.

    It needs the serve extra.

    Examples:
      maxdeck serve HuggingFaceTB/SmolLM2-135M-Instruct --name smol --port 8000
    """
    require_extra("serve", "serve", "starlette", "uvicorn", "llguidance", "prometheus_client")
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise InputError("The API key should be ASCII, without spaces, and not empty.")
    keys = parse_overrides(overrides)
    others = (*decoder_keys(), *TEMPLATE_KEYS, *MEDIA_KEYS, *HOST_KEYS, "max_target_length")
    config = inference_config(model, keys, others)
    if config.model.has_towers:
        require_extra("Serving a multimodal model", "media", "PIL", "av")
    name = name or model
    adapters = _adapters(adapter or [], name, keys)
    from maxdeck.engine.infer.on_hosts import inference_devices
    from maxdeck.engine.parallel import hosts

    with (
        inference_devices(config, name, [*adapters]) as devices,
        # Before the model loads, so that a port in use fails at once.
        _listening(host, port) if hosts.is_first() else nullcontext() as listener,
    ):
        if listener and not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            notice(f"Whoever can reach {host} can use this server. Set MAXDECK_API_KEY to ask for a key.")
        with phases() as begin:
            begin("loading the tokenizer")
            from maxdeck.engine.infer.decoding import open_decoder
            from maxdeck.engine.infer.loading import matmul_precision, required_tokenizer
            from maxdeck.engine.infer.prompts import NO_TEMPLATE
            from maxdeck.engine.serve.app import Service
            from maxdeck.engine.serve.inbox import Inbox, SharedInbox
            from maxdeck.engine.serve.on_hosts import serve_together
            from maxdeck.engine.serve.served_models import ServedModels
            from maxdeck.engine.serve.worker import DecodeWorker

            tokenizer = required_tokenizer(config)
            begin("loading the weights")
            decoding = open_decoder(config, devices, tokenizer, adapters=[*adapters.values()])
            models = ServedModels(config, decoding, name, adapters)
        if not tokenizer.has_chat_template:
            notice(NO_TEMPLATE)
        inbox = SharedInbox(models) if hosts.count() > 1 else Inbox()
        worker = DecodeWorker(decoding.scheduler, inbox, max_queue, matmul_precision(config), _warm_up_reporter())
        service = Service(models, worker, max_body_bytes, _log, api_key or "")
        if listener:
            _announce(service, listener)
        if isinstance(inbox, SharedInbox):
            code = serve_together(service, inbox, listener)
        else:
            assert listener is not None
            service.run(listener)
            code = 0
    raise typer.Exit(code)


def _adapters(given: list[str], base_name: str, keys: Mapping[str, Any]) -> dict[str, "StoredModel"]:
    adapters: dict[str, StoredModel] = {}
    for text in given:
        name, _, model = text.partition("=")
        if not (name and model):
            raise InputError(f"--adapter {text} should be a name and a model, as in --adapter sql=runs/sql-lora.")
        if name == base_name or name in adapters:
            raise InputError(f"Two models are called {name}. Give each --adapter a name of its own.")
        adapters[name] = found_model(model, keys)
    return adapters


def _announce(service: "Service", listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    slots = service.worker.scheduler.slots
    key_note = "with an API key" if service.api_key else "no API key"
    say(
        f"Serving {', '.join(service.models.by_name)} at http://{f'[{address}]' if ':' in address else address}:{port}"
        f"/v1 (requests at a time: {slots.count}, context: {slots.length} tokens, {key_note})."
    )
    tell("compiling:", "Requests are answered already, and may wait for a shape to compile.", "dim")


def _listening(host: str, port: int) -> socket.socket:
    if not host.strip():
        raise InputError("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every address.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = first_line(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Set another --port or --host.") from error


def _warm_up_reporter() -> Callable[[int, int], None]:
    """Returns a function that prints how many shapes are compiled: now and then, and at the end."""
    began = printed_at = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal printed_at
        now = time.monotonic()
        if done == total:
            tell("compiled:", f"{done} of {total} shapes, after {now - began:.0f} s.", "dim")
        elif now - printed_at > _WARM_UP_LINE_SECONDS:
            printed_at = now
            tell("compiling:", f"{done} of {total} shapes.", "dim")

    return report


def _log(line: str) -> None:
    status, _, rest = line.partition(" ")
    tell(status, rest, "green" if status == "200" else "yellow")
