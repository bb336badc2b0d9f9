"""Defines `maxdeck convert`."""

import json
import math
import os
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import MODEL_HELP, JsonFlag, Overrides, parse_overrides
from maxdeck.cli.output import print_json, say, write_line
from maxdeck.cli.progress import metered, working
from maxdeck.engine.convert.choices import DTYPES, HUB, Q8_0, TARGETS
from maxdeck.engine.errors import InputError, require_extra
from maxdeck.engine.infer.model_config import TEMPLATE_KEYS, found_model, model_config
from maxdeck.engine.notices import notice
from maxdeck.engine.text import size

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.convert.agreement import Agreement
    from maxdeck.engine.convert.convert import Conversion
    from maxdeck.engine.convert.hub_repository import HubRepository
    from maxdeck.engine.formats.models import StoredModel


@dataclass
class ConvertOptions:
    """Holds the arguments of `maxdeck convert`. The wizard fills in those that are None."""

    model: str | None
    destination: str | None
    to: str | None
    dtype: str | None
    keys: dict[str, Any]
    averaged: list[str]
    last: int | None
    drop_optimizer: bool
    merge_lora: bool
    shard_size: str | None
    force: bool
    verify: bool
    nnx: bool = False
    public: bool = False

    def checked_target(self, destination: str, sources: list["StoredModel"]) -> "Path | HubRepository":
        """Returns the path or the hub repository that a DST names, or raises if it may not be written."""
        from maxdeck.engine.convert.destination import checked_destination

        if destination.startswith(HUB):
            from maxdeck.engine.convert.hub_repository import checked_repository

            token = str(self.keys.get("hf_access_token") or "")
            return checked_repository(destination, sources, self.to, token, is_public=self.public, force=self.force)
        if self.public:
            raise InputError(f"--public goes with a DST on the hub, such as {HUB}OWNER/NAME. Name one, or remove it.")
        return checked_destination(destination, sources, force=self.force, to=self.to)

    def configs(self) -> list["Config"]:
        """Returns the config of each source model, of which there are several when averaging."""
        from maxdeck.engine.config.load import stored_model
        from maxdeck.engine.convert.destination import last_checkpoints
        from maxdeck.engine.formats.models import is_adapter

        assert self.model is not None
        names = last_checkpoints(found_model(self.model, self.keys), self.last) if self.last else [self.model]
        used_keys = ["adam_b1", "adam_b2", "encoders_path", *TEMPLATE_KEYS]
        if self.to in ("maxtext", None):
            used_keys.append("scan_layers")
        configs = [
            model_config(name, self.keys, ["model"], used_keys, takes_video=True) for name in (*names, *self.averaged)
        ]
        stored = [stored_model(config, config.model.load_parameters_path) for config in configs]
        adapters = [model.name for model in stored if is_adapter(model)]
        if self.to == "peft" and (self.merge_lora or len(configs) > 1):
            raise InputError(
                "--to peft writes one adapter as it is, neither merged nor averaged. Use --to hf for those."
            )
        if adapters and not self.merge_lora and self.to not in ("peft", None):
            raise InputError(
                f"{adapters[0]} is an adapter. Add --merge-lora to write its base with the adapter merged in."
            )
        if self.merge_lora and not adapters:
            notice("--merge-lora has no effect, since the source is not an adapter.")
        return configs

    def planned(self, configs: list["Config"]) -> "Conversion":
        """Opens the source models and plans the conversion, without writing anything."""
        from maxdeck.engine.storage import hub

        assert self.to
        is_local = self.destination is not None and "://" not in self.destination
        with working("opening"), nullcontext() if is_local else hub.streaming():
            from maxdeck.engine.checkpoints.source_model import find_source
            from maxdeck.engine.convert.convert import plan_conversion

            sources = [*map(find_source, configs)]
            shard_bytes = _bytes_of(self.shard_size or "5GB")
            options = {"keep_optimizer": not self.drop_optimizer, "as_nnx": self.nnx}
            return plan_conversion(sources, self.to, self.dtype, shard_bytes=shard_bytes, **options)

    def command(self) -> str:
        """Returns the command line that repeats this conversion without questions."""
        switches = {"drop-optimizer": self.drop_optimizer, "merge-lora": self.merge_lora, "verify": self.verify}
        switches |= {"nnx": self.nnx, "public": self.public}
        values = {"to": self.to, "dtype": self.dtype, "average-last": self.last, "max-shard-size": self.shard_size}
        words = [str(self.model), str(self.destination)]
        words += [f"{key}={value}" for key, value in self.keys.items() if key != "hf_access_token"]
        words += [word for flag, value in values.items() if value for word in (f"--{flag}", str(value))]
        words += [word for other in self.averaged for word in ("--average", other)]
        return shlex.join(
            ["maxdeck", "convert", *words, *(f"--{flag}" for flag, on in switches.items() if on), "--force"]
        )


def convert(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    destination: Annotated[
        str | None,
        typer.Argument(
            metavar="DST",
            help="The folder or .gguf file to write: local, gs:// or s3://. Or hf://OWNER/NAME, to push to the hub.",
        ),
    ] = None,
    overrides: Overrides = None,
    to: Annotated[str | None, typer.Option(metavar="|".join(TARGETS), help="The format to write.")] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="|".join((*DTYPES, Q8_0)),
            help="The dtype of the weights; q8_0 is for GGUF. Default: as stored, or float32 for a merge or average.",
        ),
    ] = None,
    drop_optimizer: Annotated[bool, typer.Option("--drop-optimizer", help="Leave out the optimizer state.")] = False,
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Merge a LoRA adapter into its base.")] = False,
    nnx: Annotated[bool, typer.Option("--nnx", help="For MaxText: write only weights, as an NNX tree.")] = False,
    averaged: Annotated[
        list[str] | None, typer.Option("--average", metavar="OTHER", help="Average with this MODEL. Repeatable.")
    ] = None,
    last: Annotated[
        int | None, typer.Option("--average-last", metavar="N", min=1, help="Average a run's last N checkpoints.")
    ] = None,
    shard_size: Annotated[
        str | None, typer.Option("--max-shard-size", metavar="SIZE", help="The largest safetensors file. Default: 5GB.")
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Keep the result only if its logits agree.")] = False,
    public: Annotated[bool, typer.Option("--public", help="Push to a public repository, not a private one.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an existing model at DST.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Use the defaults instead of asking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to Hugging Face, MaxText, GGUF or PEFT format.

    It can also push the result to the Hugging Face hub, write a maxdeck checkpoint, merge a LoRA adapter, or average
    checkpoints. Tensors are streamed, so memory use does not grow with the model. It asks for any missing argument.

    Examples:
      # Export a run for transformers and vLLM, and check the result's logits
      maxdeck convert mine exported --to hf --verify
      # Push a run to a private repository on the hub, with a model card
      maxdeck convert mine hf://OWNER/NAME --to hf
      # Write an 8-bit file for llama.cpp, and a Modelfile for Ollama
      maxdeck convert mine mine.gguf --to gguf --dtype q8_0
      # Write a checkpoint that MaxText loads
      maxdeck convert HuggingFaceTB/SmolLM2-135M-Instruct for-maxtext --to maxtext
    """
    from maxdeck.engine.config.load import stored_model
    from maxdeck.engine.convert.hub_repository import HubRepository

    words = [word for word in (model, destination, *(overrides or ())) if word is not None]
    paths = [word for word in words if not re.match(r"[A-Za-z_][\w.]*=", word) or os.path.lexists(word)]
    keys = parse_overrides(
        [*paths[2:3], *(word for word in words if word not in paths)], "MODEL and DST are the only paths."
    )
    dtype = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "Q8_0": Q8_0}.get(dtype or "", dtype)
    for flag, value, known in (("--to", to, TARGETS), ("--dtype", dtype, (*DTYPES, Q8_0))):
        if value is not None and value not in known:
            raise InputError(f"{flag} {value} is not one of {', '.join(known)}.")
    _bytes_of(shard_size or "5GB")
    model, destination = (*paths, None, None)[:2]
    switches = drop_optimizer, merge_lora, shard_size, force, verify, nnx, public
    request = ConvertOptions(model, destination, to, dtype, keys, averaged or [], last, *switches)
    interview = None
    if model is None or destination is None or to is None:
        from maxdeck.cli.wizards.convert import ask
        from maxdeck.engine.config.schema import FIELDS

        if unknown := [key for key in keys if key not in FIELDS and destination is None]:
            notice(f"{unknown[0]}={keys[unknown[0]]} is read as a config key. If it is a path, put ./ before it.")

        interview = ask(request, takes_defaults=yes)
    if shard_size and request.to != "hf":
        notice("--max-shard-size has no effect, except with --to hf.")
    if nnx and request.to != "maxtext":
        raise InputError("--nnx goes with --to maxtext. Remove it.")
    if request.dtype == Q8_0 and request.to != "gguf":
        raise InputError(f"--dtype {Q8_0} goes with --to gguf. For --to {request.to}, use one of {', '.join(DTYPES)}.")
    if verify and request.to == "gguf":
        raise InputError("--verify cannot check a GGUF file, which maxdeck does not read. Remove it.")
    if request.to == "gguf":
        require_extra("--to gguf", "gguf", "gguf")
    configs = request.configs()
    if verify and not configs[0].is_language_model:
        raise InputError("--verify compares logits, which a video model does not have. Remove it.")
    sources = [stored_model(config, config.model.load_parameters_path) for config in configs]
    target = request.checked_target(str(request.destination), sources)
    conversion = request.planned(configs)
    place = request.destination
    if isinstance(target, HubRepository):
        place = f"the {target.visibility} repository {target.name}"
    if interview and not interview.confirm(f"Write {size(conversion.bytes)} to {place}?"):
        raise typer.Exit(1)
    if isinstance(target, HubRepository):
        _push(request, target, conversion, as_json)
    else:
        _report(request, target, conversion, _write(conversion, target, verify), as_json)
    if interview and not as_json:
        say(f"To do it again without the questions:\n  {request.command()}")


def _write(conversion: "Conversion", path: Path, verify: bool) -> "Agreement | None":
    with metered("converting", conversion.export.tensor_bytes, then="verifying" if verify else "finishing") as advance:
        return conversion.write(path, advance, verify=verify)


def _push(request: ConvertOptions, repository: "HubRepository", conversion: "Conversion", as_json: bool) -> None:
    from huggingface_hub.utils import disable_progress_bars

    from maxdeck.engine.convert.push import pushing

    with pushing(conversion, repository) as push:
        agreement = _write(conversion, push.destination, request.verify)
        write_line(f"Uploading {size(conversion.bytes)} to {repository.name}.", sys.stderr)
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            commit = push.upload()
    facts = _facts(request, conversion, agreement)
    if as_json:
        print_json(facts | {"url": repository.url, "commit": commit, "private": not repository.is_public})
        return
    say(f"Pushed {facts['parameters']:,} parameters to the {repository.visibility} repository {repository.url}")
    if agreement:
        say(f"The logits agree: {agreement}.")


def _facts(request: ConvertOptions, conversion: "Conversion", agreement: "Agreement | None") -> dict[str, Any]:
    export = conversion.export
    parameters = sum(map(math.prod, export.shapes.values())) if request.to == "peft" else export.manifest.parameters
    return {
        "path": str(request.destination).rstrip("/"),
        "format": request.to,
        "parameters": parameters,
        "bytes": conversion.bytes,
        "optimizer": bool(export.tensors.slots),
        "verified": agreement and asdict(agreement),
    }


def _report(
    request: ConvertOptions, folder: Path, conversion: "Conversion", agreement: "Agreement | None", as_json: bool
) -> None:
    from maxdeck.engine.checkpoints.export import maxtext
    from maxdeck.engine.convert.destination import modelfile_of

    export = conversion.export
    facts = _facts(request, conversion, agreement)
    path = facts["path"]
    if request.to == "gguf":
        facts["modelfile"] = str(modelfile_of(folder))
    if request.to == "maxtext":
        settings = {"load_parameters_path": f"{folder}/{maxtext.step_name(export)}/items"}
        settings |= maxtext.settings(export)
        facts["maxtext_overrides"] = [f"{key}={_as_typed(value)}" for key, value in settings.items()]
    if as_json:
        print_json(facts)
        return
    state = ", with the optimizer state" if export.tensors.slots else ""
    say(f"Wrote {path}: {facts['parameters']:,} parameters{state}, in {size(conversion.bytes)}.")
    if agreement:
        say(f"The logits agree: {agreement}.")
    if modelfile := facts.get("modelfile"):
        is_local = "://" not in modelfile
        say(f"For Ollama: ollama create my-model -f {shlex.quote(modelfile)}" if is_local else f"Wrote {modelfile}.")
    if overrides := facts.get("maxtext_overrides"):
        say(f"MaxText needs these keys and no other model keys. {path}/maxtext.yml has them too:")
        say(f"  {shlex.join(overrides)}")


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _bytes_of(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    found = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not found or found < 1000:
        raise InputError(f"--max-shard-size {text} is not a size of at least 1KB. Write one such as 5GB or 500MiB.")
    return found
