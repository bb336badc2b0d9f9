"""Defines `maxdeck verify`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import JsonFlag, Model, Overrides, parse_overrides
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import working
from maxdeck.engine.infer.model_config import found_model, model_config

if TYPE_CHECKING:
    from maxdeck.engine.verify.layerwise import Verdict


def verify(
    model: Model,
    overrides: Overrides = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model that transformers loads. Default: MODEL itself."),
    ] = None,
    length: Annotated[
        int | None, typer.Option(min=2, help="The sequence length. Default: enough to exceed a short sliding window.")
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Compare only the first N layers.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the random input tokens.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare a model's outputs with transformers, layer by layer.

    It names the first block that differs, and then exits with 1. It needs the verify extra.

    Examples:
      maxdeck verify openai-community/gpt2
      # Only the first two layers, to save memory
      maxdeck verify Qwen/Qwen3-0.6B --layers 2
    """
    keys = parse_overrides(overrides)
    config = model_config(model, keys, ("model",), ())
    other = None if reference is None else found_model(reference, keys)
    with working("comparing"):
        from maxdeck.engine.checkpoints.source_model import find_source, host_build

        host_build()
        source = find_source(config)
        from maxdeck.engine.verify import job

        verdict = job.verify(source, other, length=length, layers=layers, seed=seed)
    whole = len(source.model_spec.shape.layers)
    if as_json:
        print_json({"family": source.model_spec.family.name, "model_layers": whole, **as_data(verdict)})
    else:
        rows = [(n, x.what, f"{x.error:.1e}", "ok" if x.holds else "DIFFERS") for n, x in enumerate(verdict.layers)]
        print_table(("layer", "worst stage", "error", ""), rows)
        say(verdict.conclusion(whole))
    raise typer.Exit(0 if verdict.matches else 1)


def as_data(verdict: "Verdict") -> dict[str, Any]:
    """Returns a verdict as `--json` prints it."""
    return {
        "matches": verdict.matches,
        "layers": [
            {"layer": n, "stage": x.what, "error": x.error, "limit": x.limit} for n, x in enumerate(verdict.layers)
        ],
        "logits_error": verdict.logits and verdict.logits.error,
        **({"logits_error_with_media": verdict.with_media.error} if verdict.with_media else {}),
        "divergence": verdict.divergence and verdict.divergence._asdict(),
    }
