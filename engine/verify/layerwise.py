"""Compares a model with the reference layer by layer. Each gets the reference's input, so errors do not add up."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.stack import layer_context
from maxdeck.engine.layers.state import array_specs, bind
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.verify import candidate_fixes
from maxdeck.engine.verify.candidate_fixes import CandidateFix, Weights
from maxdeck.engine.verify.findings import Finding, finding_with_rounding, rms_token_error, token_errors
from maxdeck.engine.verify.reference import Trace

OnLayer = Callable[[int, int, Finding], None]  # Gets a compared layer's index, the number of layers, and its finding.


class Divergence(NamedTuple):
    """Describes the first block that differs from the reference, and the likely cause if one was found."""

    layer: int | None
    block: str
    error: float
    cause: str | None

    def __str__(self) -> str:
        place = f"the {self.block}" if self.layer is None else f"layer {self.layer}'s {self.block}"
        cause = f"Likely cause: {self.cause}." if self.cause else "None of the usual mistakes explains it."
        return f"The first to differ is {place}, by {self.error:.1e}. {cause}"


@dataclass
class Verdict:
    """Holds the result of comparing a model with transformers."""

    layers: list[Finding] = field(default_factory=list)  # The worst stage of each layer.
    logits: Finding | None = None  # End to end, with each of maxdeck's layers feeding the next.
    divergence: Divergence | None = None
    with_media: Finding | None = None  # The logits again, from media through each side's own preprocessing.

    @property
    def matches(self) -> bool:
        """Returns whether every layer and the end-to-end logits are within their limits."""
        return (
            self.divergence is None
            and self.logits is not None
            and self.logits.holds
            and (self.with_media or self.logits).holds
        )

    def conclusion(self, whole: int) -> str:
        """Summarizes the result in a sentence or two. `whole` is the model's full number of layers."""
        if self.divergence or not self.logits:
            return str(self.divergence)
        if self.with_media and not self.with_media.holds:
            return f"The text model matches, but not with media. The {self.with_media}."
        if not self.matches:
            return f"Each layer matches alone, but together they do not. The {self.logits}."
        extent = "It matches" if len(self.layers) == whole else f"Its first {len(self.layers)} of {whole} layers match"
        seeing = f", and {self.with_media.error:.1e} with media" if self.with_media else ""
        return f"{extent} transformers in float32: the logits are within {self.logits.error:.1e}{seeing}."


def plain_context(ids: np.ndarray) -> Context:
    """Returns the context for rows of one document each, with no padding."""
    return Context(jnp.asarray(ids), jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape), jnp.ones_like(ids))


def _run_layer(
    block: Any, x: Array, inputs: tuple[Array, ...], own: Array | None, shared: Any
) -> tuple[dict[str, Array], Any]:
    stages: dict[str, Array] = {}
    ctx = Context(inputs[0], inputs[1], inputs[2], shared=dict(shared), own=own, shown=stages)
    stages["output"], _ = block(x, ctx, None)
    return stages, ctx.shared


_compiled = jax.jit(_run_layer)


@dataclass
class LayerwiseComparison:
    """Runs maxdeck's layers one at a time against a trace of transformers, and diagnoses the first mismatch."""

    model_spec: ModelSpec
    weights: Reader
    build: Build
    ids: np.ndarray
    trace: Trace
    exact_trace: Callable[[], Trace]  # In float64.

    @cached_property
    def _ends(self) -> Any:
        model = replace(self.model_spec, shape=replace(self.model_spec.shape, layers=(), towers=())).build(self.build)
        return bind(model, self._read(model, ""))

    def _read(self, module: Any, prefix: str) -> Any:
        return {
            name: np.array(self.weights.read(prefix + name), spec.struct.dtype)
            for name, spec in array_specs(module).items()
        }

    def _block(self, shape: Any, weights: Weights) -> Any:
        return bind(self.model_spec.family.block(shape, self.build), jax.tree.map(jnp.asarray, weights))

    def run(self, on_layer: OnLayer = lambda *_: None) -> Verdict:
        """Compares the embeddings, each layer and the head, and stops at the first that differs."""
        verdict = Verdict()
        (free, ctx) = self._ends.before_layers(plain_context(self.ids))
        # State shared between layers: for those fed the reference's input, and for those that run end to end.
        shared: Any = ({}, {})
        given = self.trace.calls[self.trace.layer_names[0]].input
        found = Finding("embeddings", rms_token_error(free, given))
        if not found.holds:
            return Verdict(divergence=Divergence(None, found.what, found.error, _explain_as_scale(free, given)))
        for index in range(len(self.trace.layer_names)):
            shape = self.model_spec.shape.layers[index]
            own = layer_context(ctx, index, {}).own
            weights = self._read(self.model_spec.family.block(shape, self.build), f"layers.{index}.")
            block = self._block(shape, weights)
            inputs = (ctx.tokens, ctx.positions, ctx.segments)
            fed = (jnp.asarray(given.reshape(free.shape)), inputs, own, shared[0])
            stages, fed_shared = _compiled(block, *fed)
            freely, free_shared = _compiled(block, free, inputs, own, shared[1])
            findings = [
                self._judge(index, stage, stages[stage]) for stage in self.trace.stages(index) if stage in stages
            ]
            verdict.layers.append(max(findings, key=lambda finding: finding.error))
            wrong = next((finding for finding in findings if not finding.holds), None)
            on_layer(index, len(self.trace.layer_names), wrong or verdict.layers[-1])
            if wrong:
                cause = self._cause(index, wrong, CandidateFix("", shape, weights), fed)
                verdict.divergence = Divergence(index, wrong.what, wrong.error, cause)
                return verdict
            given = self.trace.stages(index)["output"]
            free = freely["output"]
            shared = (fed_shared, free_shared)
        ours = self._logits(given.reshape(free.shape))
        found = self._judge_logits(ours)
        if not found.holds:
            verdict.divergence = Divergence(
                None, "last norm and head", found.error, self._head_cause(given.reshape(free.shape))
            )
        verdict.logits = self._judge_logits(self._logits(free))
        return verdict

    def _logits(self, x: Any, ends: Any = None) -> Array:
        ends = self._ends if ends is None else ends
        return ends.head.logits(ends.after_layers(jnp.asarray(x)))

    def _judge_logits(self, ours: Array) -> Finding:
        theirs = self.trace.logits
        return finding_with_rounding(
            "logits", rms_token_error(ours, theirs), lambda: rms_token_error(theirs, self.exact_trace().logits)
        )

    def _judge(self, index: int, stage: str, ours: Array) -> Finding:
        def rounding() -> float:
            return rms_token_error(theirs.reshape(ours.shape), self.exact_trace().stages(index)[stage])

        theirs = self.trace.stages(index)[stage]
        return finding_with_rounding(stage, rms_token_error(ours, theirs), rounding)

    def _head_cause(self, x: np.ndarray) -> str | None:
        model = replace(self.model_spec, shape=self._ends.shape).build(self.build)
        weights = self._read(model, "")
        for offset in (1, -1) if "final_norm.scale" in weights else ():
            moved = bind(model, weights | {"final_norm.scale": weights["final_norm.scale"] + offset})
            if self._judge_logits(self._logits(x, moved)).holds:
                return "a norm's offset, in final_norm.scale"
        return _explain_as_scale(self._logits(x), self.trace.logits)

    def _cause(self, index: int, wrong: Finding, unchanged: CandidateFix, fed: tuple[Any, ...]) -> str | None:
        """Returns the likely cause of a mismatch, by trying candidate fixes.

        A fix that changes the shape runs without jit, which is faster for a single try.
        """
        stage = wrong.what
        expected = self.trace.stages(index)[wrong.what]

        def result(fix: CandidateFix) -> np.ndarray:
            run = _compiled if fix.shape is unchanged.shape else _run_layer
            return np.asarray(run(self._block(fix.shape, fix.weights), *fed)[0][stage])

        for fix in self._candidate_fixes(stage, unchanged, lambda fix: result(fix).ravel() - expected.ravel()):
            if rms_token_error(result(fix), expected) <= wrong.limit:
                return fix.cause
        agreeing = (token_errors(result(unchanged), expected) <= wrong.limit).reshape(self.ids.shape).min(0)
        first = int(agreeing.argmin())
        if first > 1 and not agreeing[first:].any():
            return f"something that acts from position {first} on, such as a window"
        return _explain_as_scale(result(unchanged), expected)

    def _candidate_fixes(
        self, stage: str, unchanged: CandidateFix, residual: Callable[[CandidateFix], np.ndarray]
    ) -> Iterator[CandidateFix]:
        _, shape, weights = unchanged
        yield from candidate_fixes.weight_fixes(stage, self.model_spec.family.block(shape, self.build), shape, weights)
        yield from candidate_fixes.shape_fixes(stage, shape, weights, windows_of(self.model_spec))
        path, name = candidate_fixes.CONSTANTS.get(stage, ("", ""))
        ours = candidate_fixes.field_of(shape, path) if path else None
        if ours:
            with_value = partial(candidate_fixes.edited, shape, path)
            theirs = candidate_fixes.best_constant(
                lambda value: residual(CandidateFix("", with_value(value), weights)), ours
            )
            yield CandidateFix(
                f"{name}: the reference's is {theirs:.5g}, and maxdeck's {ours:.5g}", with_value(theirs), weights
            )


def windows_of(model_spec: ModelSpec) -> set[int]:
    """Returns the distinct sliding window sizes and sparse attention limits of a model's layers."""
    paths = ("attention.window", "attention.indexer.reach")
    return {candidate_fixes.field_of(layer, path) for layer in model_spec.shape.layers for path in paths} - {None}


def _explain_as_scale(ours: Any, theirs: np.ndarray) -> str | None:
    ours = np.asarray(ours, np.float64)
    theirs = np.asarray(theirs)
    if ours.size != theirs.size:
        return "another size"
    if not np.isfinite(ours).all():
        return "values that are not finite"
    factor = np.vdot(ours, theirs) / max(np.vdot(ours, ours), 1e-30)
    if Finding("", rms_token_error(factor * ours, theirs)).holds:
        return f"a scale: the reference's values are {factor:.5g} times maxdeck's"
    return None
