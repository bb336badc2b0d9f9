"""Defines the conformance suite. A family needs only a tiny config: each check is a function of one `ConformanceCase`.

transformers computes three documents, one at a time. Every packed, padded, scanned, sharded or decoded input here is
made of their prefixes, so every check compares with transformers and none with maxdeck itself.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.convert.convert import plan_conversion
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, array_specs, bind, canonical_arrays
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.verify import reference
from maxdeck.engine.verify.findings import (
    Finding,
    finding_with_rounding,
    relative_error,
    token_errors,
    with_small_joined,
)

LENGTH = 72  # Longer than one chunk of the delta rule.
Rows = Sequence[Sequence[tuple[int, int]]]  # For each row, its pieces: a document, and how many of its tokens.
UNPACKED: Rows = [[(0, LENGTH)], [(1, LENGTH)], [(2, LENGTH)]]
PACKED: Rows = [[(0, LENGTH), (1, 3), (2, 37), (1, 30)], [(2, 1), (1, 70), (0, 9)]]  # Over one block of queries.


def transformers_config(config: Mapping[str, Any], model_file: str = "") -> Mapping[str, Any]:
    """Returns the config, inside its multimodal wrapper if transformers has no class for the text model alone."""
    if reference.has_text_model(config["model_type"]):
        return config
    whole = {"architectures": None, "dtype": "float32", "tie_word_embeddings": False} | dict(config)
    return read_model_spec(config, model_file).family.exported_config(whole)


def cpu_build(fsdp: int = 1, tensor: int = 1, **options: Any) -> Build:
    """Returns a `Build` on a mesh of CPU devices, with these FSDP and tensor parallel sizes."""
    devices = jax.devices("cpu")[: fsdp * tensor]
    if len(devices) < fsdp * tensor:
        raise InputError(f"This check needs {fsdp * tensor} devices. Set JAX_NUM_CPU_DEVICES={fsdp * tensor}.")
    return Build(
        Layout(make_mesh(HardwareConfig(ici_fsdp_parallelism=fsdp, ici_tensor_parallelism=tensor), devices)), **options
    )


class ConformanceCase:
    """Holds a tiny transformers model with random weights, saved in `folder`, and the family that should equal it."""

    def __init__(self, config: Mapping[str, Any], folder: Path, model_file: str = "", seed: int = 0) -> None:
        self.folder = folder
        self.theirs = reference.randomised(transformers_config(config, model_file), seed)
        table = self.theirs.get_input_embeddings()
        if table.padding_idx == 0:  # Some models zero that row whenever they load.
            table.weight.data[0] = 0
        reference.save(self.theirs, folder / "model")
        self.source = find_source(
            merge_settings({}, {"load_parameters_path": str(folder / "model"), "model_file": model_file})
        )
        self.model_spec = self.source.model_spec
        # Never 0, which may be the padding id: PyTorch gives that row no gradient.
        self.ids = np.random.default_rng(seed).integers(1, self.model_spec.shape.vocabulary, (3, LENGTH + 1), np.int32)
        self.ids[0, 20] = 2  # An EOS token, which n-gram embeddings do not reach across.

    @cached_property
    def logits(self) -> np.ndarray:
        """Returns transformers' logits for the three documents, as [document, position, vocabulary]."""
        return reference.logits(self.theirs, self.ids[:, :-1])

    @cached_property
    def exact(self) -> reference.Model:
        """Returns a float64 copy of transformers' model, to measure its own rounding error."""
        return reference.in_float64(self.theirs)

    def load(self, build: Build, name: str = "model") -> tuple[Decoder, Arrays]:
        """Builds maxdeck's model, and loads the weights that are saved in the subfolder `name`."""
        model = self.model_spec.build(build)
        return model, load_weights(HuggingFaceModel(name, self.folder / name), self.model_spec, array_specs(model))

    def batch(self, rows: Rows) -> Batch:
        """Packs document prefixes into a batch, as `rows` describes."""
        arrays = np.zeros((4, len(rows), max(sum(count for _, count in row) for row in rows)), np.int32)
        for index, row in enumerate(rows):
            pieces = [(self.ids[d, :n], self.ids[d, 1 : n + 1], range(n), [s] * n) for s, (d, n) in enumerate(row, 1)]
            arrays[:, index, : sum(count for _, count in row)] = np.hstack([*map(np.array, pieces)])
        tokens, targets, positions, segments = arrays
        return Batch(tokens, targets, positions, segments, (segments > 0).astype(np.float32))

    def judge_logits(self, ours: Any, documents: Any, positions: Any) -> Finding:
        """Compares maxdeck's logits with transformers' at these documents and positions."""
        expected = self.logits[documents, positions]

        def rounding() -> float:
            return relative_error(expected, reference.logits(self.exact, self.ids[:, :-1])[documents, positions])

        return finding_with_rounding("logits", relative_error(ours, expected), rounding)


def _token_locations(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Returns the document and the position of each token that is not padding."""
    documents, positions = np.array([(d, n) for row in rows for d, count in row for n in range(count)]).T
    return documents, positions


def _loss_and_logits(model: Decoder, weights: Arrays, buffers: Arrays, batch: Batch) -> tuple[Any, Any]:
    bound = bind(model, weights | buffers)
    hidden = bound(Context(batch.tokens, batch.positions, batch.segments, jax.random.key(0))).hidden
    total = bound.head.weighted_loss(hidden, batch.targets, batch.weights)[0]
    return total / batch.weights.sum(), bound.head.logits(hidden)


def _loss_logits_gradients(
    subject: ConformanceCase, rows: Rows, build: Build
) -> tuple[float, np.ndarray, dict[str, np.ndarray]]:
    (model, arrays) = subject.load(build)
    batch = subject.batch(rows)
    specs = array_specs(model)
    buffers = {name: arrays.pop(name) for name, spec in specs.items() if spec.role == "buffer"}
    step = jax.jit(jax.value_and_grad(partial(_loss_and_logits, model), has_aux=True))
    (loss, logits), gradients = step(arrays, buffers, to_devices(batch, build.layout, 1))
    return float(loss), np.asarray(logits)[: len(rows)][batch.segments > 0], canonical_arrays(specs, gradients)


def training(subject: ConformanceCase, rows: Rows = PACKED, **options: Any) -> list[Finding]:
    """Checks the logits, the loss and every gradient. `options` go to `cpu_build`."""
    loss, logits, apart = _loss_logits_gradients(subject, rows, cpu_build(**options))
    gradients = with_small_joined(apart, 2)
    places = _token_locations(rows)
    counts = np.zeros((3, LENGTH))
    np.add.at(counts, places, 1)

    @cache
    def theirs(is_exact: bool) -> dict[str, Any]:
        name = f"gradients-{is_exact}"
        value = reference.save_gradients(
            subject.exact if is_exact else subject.theirs, subject.ids, counts, subject.folder / name
        )
        model, arrays = subject.load(cpu_build(), name)
        stored = canonical_arrays(array_specs(model), arrays)
        return {"loss": value, **with_small_joined({name: stored[name] for name in apart}, 2)}

    # Some gradients are zero but for rounding, such as that of a bias which shifts all of a query's scores alike.
    least = 0.01 * float(np.median([np.linalg.norm(theirs(False)[name]) for name in gradients]))

    def judge(name: str, ours: Any) -> Finding:
        expected = theirs(False)[name]
        what = name if name == "loss" else f"gradient of {name}"
        return finding_with_rounding(
            what, relative_error(ours, expected, least), lambda: relative_error(expected, theirs(True)[name], least)
        )

    return [subject.judge_logits(logits, *places), judge("loss", loss), *(judge(*entry) for entry in gradients.items())]


def decoding(subject: ConformanceCase, **options: Any) -> list[Finding]:
    """Checks cached decoding: two uneven prefills into reused KV-cache slots, then single tokens past any window."""
    model, arrays = subject.load(cpu_build(scan_layers=True, max_segments=1, **options))
    slots = Slots(model, arrays, 4, LENGTH, chunk_tokens=19, page_size=4)
    documents = [0, 1, 2, 0]
    found = []
    places = []
    slots.append(dict.fromkeys(range(4), [7] * 19))
    for slot in range(4):
        slots.start(slot, slot, 0)
    for counts in [[19, 5, 0, 1], [7, 19, 11, 2], *([1, 1, n % 3 > 0, 1] for n in range(30))]:
        pieces = {
            slot: subject.ids[documents[slot], len(slots.tokens[slot]) :][:count].tolist()
            for slot, count in enumerate(counts)
            if count
        }
        hidden, firsts = slots.append(pieces)
        logits = np.concatenate(np.asarray(slots.head.logits(hidden)))
        for slot, first in firsts.items():
            end = len(slots.tokens[slot])
            found.append(logits[first : first + counts[slot]])
            places += [(documents[slot], position) for position in range(end - counts[slot], end)]
    return [subject.judge_logits(np.concatenate(found), *np.transpose(places))]


def bfloat16(subject: ConformanceCase) -> list[Finding]:
    """Checks that the error in bfloat16 is at most twice transformers' own, and that all values are finite.

    It uses the lower quartile over tokens, since rounding may route a token to another expert and attention spreads
    that error.
    """
    _, logits, gradients = _loss_logits_gradients(subject, PACKED, cpu_build(scan_layers=True, dtype="bfloat16"))
    rounded = reference.logits(
        reference.load(subject.folder / "model", subject.theirs.config.to_dict(), "bfloat16"), subject.ids[:, :-1]
    )
    ours, theirs = (
        float(np.quantile(token_errors(x[None], subject.logits[_token_locations(PACKED)]), 0.25))
        for x in (logits, rounded[_token_locations(PACKED)])
    )
    broken = sum(not np.isfinite(x).all() for x in (logits, *gradients.values()))
    return [Finding("logits in bfloat16", ours, 2 * theirs), Finding("tensors that are not finite", broken, 0)]


def export(subject: ConformanceCase) -> list[Finding]:
    """Checks that an export to Hugging Face format gives transformers the same tensors and logits."""
    folder = subject.folder / "export"
    plan_conversion([subject.source], "hf", None, keep_optimizer=False, shard_bytes=2**30).write(folder, lambda _: None)
    again = reference.load(folder, HuggingFaceModel("export", folder).architecture())
    before = reference.weights(subject.theirs)
    after = reference.weights(again)
    changed = sum(not np.array_equal(x, after.get(name, ())) for name, x in before.items())
    logits = relative_error(reference.logits(again, subject.ids[:, :-1]), subject.logits)
    return [Finding("tensors changed by an export", changed, 0), Finding("logits of the export", logits, 1e-6)]


def counts(subject: ConformanceCase) -> list[Finding]:
    """Checks the parameter count, and that a token's FLOPs outside attention and recurrence are twice its weights."""
    model = subject.model_spec.build(cpu_build())
    theirs = reference.parameter_count(subject.theirs.config.to_dict())
    modules = [module for _, module in nnx.iter_modules(model) if hasattr(module, "kernel") or hasattr(module, "taps")]
    flops = model.cost().flops + sum(module.cost().flops for module in modules)  # type: ignore[attr-defined]
    return [
        Finding("parameters", abs(subject.model_spec.manifest(cpu_build()).parameters - theirs), 0),
        Finding("FLOPs", relative_error(flops, 2 * reference.multiplied_weights(subject.theirs)), 1e-9),
    ]


CHECKS: dict[str, Callable[[ConformanceCase], list[Finding]]] = {
    "packed": partial(training, scan_layers=True),
    "unrolled": partial(training, rows=UNPACKED, attention="reference", max_segments=1),
    "sharded": partial(training, scan_layers=True, remat_policy="full", fsdp=2, tensor=2),
    "decoding": decoding,
    "sharded-decoding": partial(decoding, fsdp=2, tensor=2),
    "bfloat16": bfloat16,
    "export": export,
    "counts": counts,
}


def failures(check: str, config: Mapping[str, Any], folder: Path, model_file: str = "") -> list[str]:
    """Runs one check, and describes each finding that exceeds its limit. A test asserts that there are none."""
    return [str(finding) for finding in CHECKS[check](ConformanceCase(config, folder, model_file)) if not finding.holds]
