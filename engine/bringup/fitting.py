"""Finds the options that tensor names and shapes do not reveal, by matching shared blocks to recorded activations."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from maxdeck.engine.bringup.proposals import Proposer
from maxdeck.engine.bringup.recipes import HEAD_DIM, CallCode, Recipe, as_code, combinations, evaluated, number
from maxdeck.engine.bringup.tiny_model import VOCABULARY, WIDTH, TinyModel
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.layers.attention.mla import LatentAttention
from maxdeck.engine.layers.attention.self_attention import Attention
from maxdeck.engine.layers.moe.experts import Experts
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.state import array_specs, bind
from maxdeck.engine.verify.conformance import cpu_build
from maxdeck.engine.verify.findings import TOLERANCE, rms_token_error
from maxdeck.engine.verify.layerwise import plain_context
from maxdeck.engine.verify.reference import BRANCHES
from maxdeck.engine.weight_maps.table import Ignore, Row, Table, Under, expand_braces

MAX_TRIES = 400  # For one attention or MLP branch.
_FALLBACKS = {"attention": CallCode("AttentionShape.read", ("hf",), {}), "mlp": CallCode("MlpShape.read", ("hf",), {})}


class Obstacle(NamedTuple):
    """Describes a part of the model that the shared blocks cannot reproduce, and that needs new code."""

    layer: int | None
    block: str
    module: str  # The class in transformers, whose source shows the computation.
    reason: str

    def __str__(self) -> str:
        place = f"the {self.block}" if self.layer is None else f"layer {self.layer}'s {self.block}"
        return f"{place} ({self.module}): {self.reason}"


class FittedLayer(NamedTuple):
    """Holds the recipes for one layer's attention, MLP, and the norms and residuals around them."""

    attention: Recipe
    mlp: Recipe
    block: Recipe


@dataclass
class Fit:
    """Holds the recipes that reproduce a model. Where there is an obstacle, it holds the nearest recipe found."""

    prefix: str = ""  # The start of the layers' tensor names, such as "model.layers".
    norm: CallCode = CallCode("NormShape.read", ("hf",), {})  # noqa: RUF009 (a tuple)
    ends: Recipe = Recipe(CallCode("DecoderShape.read", ("hf", "layers", "norm"), {}), ())  # noqa: RUF009
    layers: list[FittedLayer] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # Globs of stored tensors that transformers ignores.
    obstacles: list[Obstacle] = field(default_factory=list)


class Fitter:
    """Tries candidate recipes for each part of a tiny model, until one reproduces transformers' output."""

    def __init__(self, tiny_model: TinyModel) -> None:
        self._tiny_model = tiny_model
        self._trace = tiny_model.trace
        self._proposer = Proposer(tiny_model)
        self._build = cpu_build(attention="reference", max_segments=1)
        self._ctx = plain_context(tiny_model.ids)
        self._shapes = {name: info.shape for name, info in tiny_model.tensors.list().items()}
        numbered = (match[1] for name in self._shapes if (match := re.match(r"(.+?)\.\d+\.", name)))
        self._fit = Fit(next(numbered, ""))
        self._norm = NormShape(WIDTH, 1e-6)
        self._found: dict[str, list[Recipe]] = {which: [] for which in BRANCHES}

    def run(self) -> Fit:
        """Fits the embeddings and head, then each layer in order. It stops after a layer with an obstacle."""
        self._fit_ends()
        for index in range(len(self._trace.layer_names)):
            branches = [self._fit_branch(index, which) for which in BRANCHES]
            self._fit.layers.append(FittedLayer(branches[0], branches[1], self._fit_block(index)))
            if any(obstacle.layer is not None for obstacle in self._fit.obstacles):
                break
        return self._fit

    def _add_obstacle(self, layer: int | None, block: str, module: str | None, reason: str) -> None:
        self._fit.obstacles.append(Obstacle(layer, block, self._trace.classes.get(module or "", "its layer"), reason))

    def _bound(self, module: Any, rows: Iterable[Row], ours: str, theirs: str) -> Any:
        specs = array_specs(module)
        shapes = {f"{ours}.{name}": spec.layer_shape for name, spec in specs.items()}
        rows = [
            replace(row, groups=evaluated(row.groups, self._tiny_model)) if isinstance(row.groups, str) else row
            for row in rows
        ]
        table = Table(Under("", theirs, *rows), Ignore("*", "the other parts"))
        reader = ImportedReader(
            self._tiny_model.tensors, table, [*table.links(shapes, self._shapes)], shapes, "Its tensors"
        )
        return bind(module, {name: jnp.asarray(reader.read(f"{ours}.{name}")) for name in specs})

    def _norm_rows(self, ours: str, module: str, prefix: str = "") -> list[Row]:
        saved = {
            part: self._tiny_model.saved_name(f"{module}.{theirs}")
            for part, theirs in (("scale", "weight"), ("bias", "bias"))
        }
        return [Row(f"{ours}.{part}", name.removeprefix(prefix)) for part, name in saved.items() if name]

    def _norm_error(self, shape: NormShape, module: str) -> float:
        try:
            norm = self._bound(Norm(shape, self._build), self._norm_rows("norm", module), "norm", "")
        except InputError:
            return np.inf
        return rms_token_error(norm(self._trace.calls[module].input), self._trace.calls[module].output)

    def _fit_norm(self, module: str) -> None:
        parts = {row.ours for row in self._norm_rows("norm", module)}
        epsilons = ["1e-5", "1e-6"]
        if self._tiny_model.hf.get("rms_norm_eps", 0.0):
            epsilons.insert(0, number("rms_norm_eps"))

        def calls() -> Iterator[CallCode]:
            for picked in combinations({"epsilon": epsilons, "offset": [None, "1.0"], "centered": [None, "True"]}):
                is_biased = "norm.bias" in parts
                biased = None if is_biased == bool(picked["centered"]) or not parts else str(is_biased)
                yield CallCode(
                    "NormShape",
                    ('hf.get("hidden_size")',),
                    picked | {"biased": biased, "learned": None if parts else "False"},
                )

        error, self._fit.norm = _best(
            calls(), lambda call: self._norm_error(evaluated(call, self._tiny_model), module), self._fit.norm
        )
        self._norm = evaluated(self._fit.norm, self._tiny_model)
        if error > TOLERANCE:
            self._add_obstacle(None, "last norm", module, "it is neither an RMS norm nor a layer norm")

    def _fit_ends(self) -> None:
        calls = self._trace.calls
        names = self._trace.layer_names
        tiny_model = self._tiny_model
        outside = {name: shape for name, shape in self._shapes.items() if not name.startswith(f"{self._fit.prefix}.")}
        tables = sorted(
            (name for name in outside if outside[name] == (VOCABULARY, WIDTH)),
            key=lambda n: bool(re.search("head|out", n)),
        )
        last = self._norm_with(
            "input", calls[names[-1]].output, [name for name in self._trace.norms if not name.startswith(names[-1])]
        )
        if not tables or not last:
            self._add_obstacle(None, "embeddings and last norm", "", "they were not found where a decoder has them")
            return
        self._fit_norm(last)
        head = tables[-1] if len(tables) > 1 else "lm_head.weight"
        rows = [
            Row("embed.table", tables[0], also=(head,)),
            *self._norm_rows("final_norm", last),
            Row("unembed.table", head),
        ]
        embedded = tiny_model.tensors.read(tables[0])[tiny_model.ids]
        logits = calls[last].output @ tiny_model.tensors.read(tables[-1]).T
        keywords = {"tied": "True" if len(tables) == 1 else None}
        keywords["embed_scale"] = self._factor(embedded, calls[names[0]].input, None, "embeddings", "")
        caps: dict[str | None, Any] = {None: self._trace.logits} | {
            number(key): cap for key, cap in tiny_model.numbers("(final|logits?).*cap").items()
        }
        with np.errstate(all="ignore"):
            uncapped = {code: x if code is None else x * np.arctanh(self._trace.logits / x) for code, x in caps.items()}
        cap = min(uncapped, key=lambda code: np.nan_to_num(_best_factor(logits, uncapped[code])[1], nan=np.inf))
        keywords |= {"logit_scale": self._factor(logits, uncapped[cap], None, "head", ""), "logit_cap": cap}
        self._fit.ends = Recipe(self._fit.ends.call._replace(keywords=keywords), tuple(rows))

    def _factor(self, ours: np.ndarray, theirs: np.ndarray, layer: int | None, block: str, module: str) -> str | None:
        factor, error = _best_factor(ours, theirs)
        code = as_code(factor, self._tiny_model, self._norm)
        if error > 10 * TOLERANCE or code is None:
            reason = "it does more than scale" if error > 10 * TOLERANCE else f"no key gives its scale of {factor:.5g}"
            self._add_obstacle(layer, block, module, reason)
        return None if code == "1.0" else code

    def _norm_with(self, side: str, value: np.ndarray, norms: Iterable[str]) -> str | None:
        calls = self._trace.calls
        return next(
            (n for n in norms if n in calls and np.array_equal(getattr(calls[n], side).ravel(), value.ravel())), None
        )

    def _fit_branch(self, index: int, which: str) -> Recipe:
        module = self._trace.branch(index, which)
        prefix = f"{self._fit.prefix}.{index}"
        fallback = Recipe(_FALLBACKS[which], ())
        if module is None:
            self._add_obstacle(index, which, self._trace.layer_names[index], "the layer has no such part")
            return fallback
        inside = {
            name.removeprefix(f"{prefix}."): x for name, x in self._shapes.items() if name.startswith(f"{prefix}.")
        }
        tensors = {
            re.sub(r"\.\d+\.", ".{e}.", n): x
            for n, x in inside.items()
            if re.fullmatch(BRANCHES[which], n.partition(".")[0])
        }
        has_norms = any(name.startswith(f"{module}.") for name in self._trace.norms)
        proposed = self._proposer.attention(tensors, has_norms) if which == "attention" else self._proposer.mlp(tensors)
        (given, expected) = self._trace.calls[module]
        refusals = []

        def error_of(recipe: Recipe) -> float:
            try:
                shape = evaluated(
                    recipe.call,
                    self._tiny_model,
                    norm=self._norm,
                    dim=evaluated(HEAD_DIM, self._tiny_model, norm=self._norm),
                )
                part = self._bound(shape.make(self._build), recipe.rows, which, prefix)
            except InputError as error:
                refusals.append(error.problems[0])
                return np.inf
            x = jnp.asarray(given.reshape(*self._tiny_model.ids.shape, -1))
            if isinstance(part, Attention | LatentAttention):
                return rms_token_error(part(x, self._ctx, None)[0], expected)
            return rms_token_error(part(x, self._ctx) if isinstance(part, Experts) else part(x), expected)

        error, recipe = _best(
            itertools.chain(self._found[which], itertools.islice(proposed, MAX_TRIES)), error_of, fallback
        )
        unmapped = [name for name in tensors if not any(name in expand_braces(row.theirs) for row in recipe.rows)]
        if error <= TOLERANCE and not unmapped:
            if recipe not in self._found[which]:
                self._found[which].append(recipe)
        elif refusals and error == np.inf:
            self._add_obstacle(index, which, module, refusals[0].rstrip("."))
        elif error == np.inf:
            self._add_obstacle(
                index, which, module, f"no shared block has the tensors {short_list(tensors)}, at sizes that keys give"
            )
        elif unmapped:
            self._add_obstacle(index, which, module, f"the shared blocks have no place for {short_list(unmapped)}")
        else:
            self._add_obstacle(
                index,
                which,
                module,
                f"no options of the shared blocks give its output; the nearest are off by {error:.1e}",
            )
        return recipe

    def _fit_block(self, index: int) -> Recipe:
        """Places each norm by finding the branch whose recorded input or output equals the norm's."""
        layer = self._trace.layer_names[index]
        calls = self._trace.calls
        norms = [name for name in self._trace.norms if name.rpartition(".")[0] == layer]
        places = {}
        added = []
        for which in BRANCHES:
            if branch := self._trace.branch(index, which):
                places[f"{which}_norm"] = self._norm_with("output", calls[branch].input, norms)
                places[f"{which}_out_norm"] = after = self._norm_with("input", calls[branch].output, norms)
                added.append(calls[after or branch].output.reshape(calls[layer].input.shape))
        before = places.get("attention_norm")
        after = places.get("attention_out_norm")
        mlp_entry = places.get("mlp_norm") or self._trace.branch(index, "mlp")
        mlp_input = calls[mlp_entry].input if mlp_entry else np.empty(0)
        keywords = {"norms_before": None if before else "False", "norms_after": "True" if after else None}
        keywords["parallel"] = "True" if np.array_equal(mlp_input.ravel(), calls[layer].input.ravel()) else None
        keywords["shares_norm"] = "True" if before and before == places.get("mlp_norm") else None
        if not self._fit.obstacles:
            if bool(before) != bool(places["mlp_norm"]) or bool(after) != bool(places["mlp_out_norm"]):
                self._add_obstacle(index, "norms", layer, "its two branches have them in different places")
            elif odd := [
                name for name in norms if name not in places.values() or self._norm_error(self._norm, name) > TOLERANCE
            ]:
                self._add_obstacle(
                    index,
                    "norms",
                    odd[0],
                    f"{odd[0]} is unlike the last norm, or in another place than around a branch",
                )
            else:
                keywords["branch_scale"] = self._factor(
                    np.sum(added, 0), calls[layer].output - calls[layer].input, index, "residual", layer
                )
        placed = {
            ours: name for ours, name in places.items() if name and not (ours == "mlp_norm" and keywords["shares_norm"])
        }
        rows = [
            row for ours, name in placed.items() for row in self._norm_rows(ours, name, f"{self._fit.prefix}.{index}.")
        ]
        return Recipe(CallCode("LayerShape", ("attention", "mlp", "norm"), keywords), tuple(rows))


def _best(candidates: Iterable[Any], error_of: Callable[[Any], float], fallback: Any) -> tuple[float, Any]:
    """Returns the error and the candidate: the first that is within tolerance, or else the nearest."""
    best = (np.inf, fallback)
    for candidate in candidates:
        error = error_of(candidate)
        if error < best[0]:
            best = (error, candidate)
        if error <= TOLERANCE:
            break
    return best


def _best_factor(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    if ours.size != theirs.size:
        return 1.0, np.inf
    factor = float(np.vdot(ours.astype(np.float64), theirs) / np.vdot(ours.astype(np.float64), ours))
    return factor, rms_token_error(factor * ours, theirs)
