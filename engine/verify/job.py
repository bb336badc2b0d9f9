"""Sets up `maxdeck verify`: the reference model, the input tokens, and a check that both models fit in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from maxdeck.engine.checkpoints.huggingface import quantization
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.checkpoints.safetensors import INDEX_FILE, weight_files
from maxdeck.engine.checkpoints.source_model import SourceModel
from maxdeck.engine.convert.agreement import LazyWeight, eager_logits, random_media
from maxdeck.engine.convert.convert import plan_conversion
from maxdeck.engine.data.media.files import require_reader
from maxdeck.engine.data.media.placeholders import PreparedMedia, placed
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import CONFIG_FILE, TOKENIZER_FILES, HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.layers.state import canonical_shapes
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import scratch_folder
from maxdeck.engine.text import size
from maxdeck.engine.verify import reference
from maxdeck.engine.verify.conformance import cpu_build
from maxdeck.engine.verify.findings import Finding, finding_with_rounding, rms_token_error
from maxdeck.engine.verify.layerwise import LayerwiseComparison, OnLayer, Verdict, windows_of

DEFAULT_LENGTH = 72
MAX_DEFAULT_LENGTH = 1200


def with_fewer_layers(config: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Returns a Hugging Face config with only its first `count` layers. Per-layer lists are cut too."""
    text = config.get("text_config")
    if isinstance(text, dict):
        return {**config, "text_config": with_fewer_layers(text, count)}
    key = next(name for name in ("num_hidden_layers", "n_layer", "num_layers", "n_layers") if name in config)
    lists = {
        name: x for name, x in config.items() if isinstance(x, list) and len(x) >= config[key] and "token" not in name
    }
    return {**config, **{name: x[:count] for name, x in lists.items() if name != "architectures"}, key: count}


def layers_that_fit(source: SourceModel) -> int:
    """Returns how many layers can be compared in the free memory.

    transformers holds its whole model in float32. maxdeck holds the embeddings, the head and one layer at a time.
    """
    sizes = np.zeros(len(source.model_spec.shape.layers) + 1)
    for name, shape in canonical_shapes(source.specs).items():
        sizes[int(name.split(".")[1]) + 1 if name.startswith("layers.") else 0] += 4 * np.prod(shape, dtype=float)
    return int(
        (np.cumsum(sizes)[1:] + 2 * sizes[0] + 3 * sizes[1:].max() < 0.9 * psutil.virtual_memory().available).sum()
    )


@contextmanager
def _for_transformers(source: SourceModel, other: StoredModel | None) -> Iterator[HuggingFaceModel]:
    model = other or source.stored
    if isinstance(model, HuggingFaceModel) and not model.base and not quantization(model):
        names = [file.name for file in weight_files(model)[0]]
        yield HuggingFaceModel(
            model.name, model.local_copy([*names, INDEX_FILE, CONFIG_FILE, *TOKENIZER_FILES, "*processor_config.json"])
        )
        return
    if other:
        raise InputError(f"--reference {other.name} is not an unquantized Hugging Face model. Use `maxdeck convert`.")
    notice(
        f"transformers is given an export of {model.name}, so this checks the computation, and not how that format "
        "was read. --reference compares with the original."
    )
    with scratch_folder() as scratch:
        folder = Path(scratch, "model")
        conversion = plan_conversion([source], "hf", "float32", keep_optimizer=False, shard_bytes=2**32)
        conversion.write(folder, lambda _: None)
        yield HuggingFaceModel(model.name, folder)


def probe_length(source: SourceModel, asked: int | None) -> int:
    """Returns the sequence length to compare on. By default it exceeds every sliding window that is short."""
    windows = windows_of(source.model_spec)
    positions = source.model_spec.shape.learned_positions
    length = asked or max([DEFAULT_LENGTH, *(window + 16 for window in windows if window + 16 <= MAX_DEFAULT_LENGTH)])
    if asked and positions and asked > positions:
        raise InputError(f"--length {asked} exceeds the model's {positions} learned positions. Lower it.")
    heads = source.config.model.base_num_query_heads or 1
    vocabulary = source.model_spec.shape.vocabulary
    needed = 4 * length * (heads * length + vocabulary)
    if asked and needed > psutil.virtual_memory().available:
        raise InputError(f"At --length {asked}, transformers' scores and logits alone take {size(needed)}. Lower it.")
    if unreached := [window for window in windows if window >= length]:
        notice(f"{length} tokens do not test a window of {max(unreached)}. Add --length {max(unreached) + 16}.")
    return min(length, positions or length)


def verify(
    source: SourceModel,
    other: StoredModel | None = None,
    *,
    length: int | None = None,
    layers: int | None = None,
    seed: int = 0,
    on_layer: OnLayer = lambda *_: None,
) -> Verdict:
    """Compares a model with transformers on random tokens, layer by layer, and then with media if it takes any.

    transformers loads `other` if that is given, or else the source itself, exported if it is in another format.
    """
    if source.model_spec.shape.blocks:
        raise InputError(
            "transformers has no block diffusion. training_objective=causal_lm compares it as a causal model."
        )
    whole = len(source.model_spec.shape.layers)
    count = min(layers or whole, whole)
    length = probe_length(source, length)
    fitting = layers_that_fit(source)
    if fitting < count:
        advice = f"--layers {fitting} compares as many as fit" if fitting else "Use a larger host"
        free = size(psutil.virtual_memory().available)
        raise InputError(f"{count} layers in float32 need more than the {free} that are free. {advice}.")
    weights = source.open().weights
    with _for_transformers(source, other) as stored:
        config = stored.architecture()
        config = with_fewer_layers(config, count) if count < whole else config
        theirs = reference.load(stored.fetch([]), config, with_towers=bool(source.model_spec.media))
        sizes = (theirs.config.get_text_config().num_hidden_layers, *theirs.get_input_embeddings().weight.shape)
        ours = (count, source.model_spec.shape.vocabulary, source.model_spec.shape.norm.size)
        if sizes != ours:
            raise InputError(f"The reference's layers, vocabulary and width are {sizes}, and the model's {ours}.")
        ids = np.random.default_rng(seed).integers(min(3, ours[1] - 1), min(ours[1], 30_000), (1, length), np.int32)
        exact = cache(lambda: reference.trace(reference.in_float64(theirs), ids))
        verdict = LayerwiseComparison(
            source.model_spec, weights, cpu_build(max_segments=1), ids, reference.trace(theirs, ids), exact
        ).run(on_layer)
        if verdict.matches and source.model_spec.media:
            shape = replace(source.model_spec.shape, layers=source.model_spec.shape.layers[:count])
            verdict.with_media = _with_media(replace(source.model_spec, shape=shape), weights, theirs, stored.fetch([]))
        return verdict


def _with_media(model_spec: ModelSpec, weights: Reader, theirs: reference.Model, folder: Path) -> Finding:
    towers = {tower.kinds[0]: (name, tower) for name, tower in model_spec.shape.towers}
    for kind in towers:
        require_reader(kind)
    ids, inputs = reference.with_media(folder, {kind: random_media(kind) for kind in towers})
    try:
        media = placed(
            ids[0],
            [PreparedMedia(name, x.prepare(random_media(kind), None), b"") for kind, (name, x) in towers.items()],
        )
    except ValueError:
        return Finding("count of the media's tokens", np.inf)
    ours = eager_logits(model_spec, {name: LazyWeight(weights, name) for name in weights.list()}, ids[0], media)
    expected = reference.logits(theirs, ids, inputs)

    def rounding() -> float:
        return rms_token_error(expected, reference.logits(reference.in_float64(theirs), ids, inputs))

    return finding_with_rounding("logits with media", rms_token_error(ours[None], expected), rounding)
