"""Proposes the recipes that are consistent with a branch's tensors and the config, most likely first."""

import itertools
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from maxdeck.engine.bringup.recipes import CallCode, Recipe, combinations, number
from maxdeck.engine.bringup.tiny_model import EXPERTS, WIDTH, TinyModel
from maxdeck.engine.checkpoints.reader import Shape
from maxdeck.engine.layers.attention.mla import hf_latent
from maxdeck.engine.layers.mlp import ACTIVATIONS, TRANSPOSED
from maxdeck.engine.verify import reference
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under

Tensors = Mapping[str, Shape]  # One branch's shapes by name within the layer. `{e}` is an expert's index.
_ATTENTION_WORDS = {
    "q": r"q_proj|wq|query|q",
    "k": r"k_proj|wk|key|k",
    "v": r"v_proj|wv|value|v",
    "out": r"o_proj|out_proj|wo|dense|c_proj|o",
    "gate": r"gate_proj|g_proj|gate",
    "{q,k,v}": r"qkv(_proj)?|query_key_value|c_attn|wqkv|w_pack",
    "q_norm": r"(q|query)_(layer_?)?norm",
    "k_norm": r"(k|key)_(layer_?)?norm",
}
_HEADS = "(heads dim) -> heads dim"
_KV_HEADS = 'hf.get("num_key_value_heads", hf.get("num_attention_heads"))'


class Proposer:
    """Enumerates candidate recipes for the attention and MLP branches of a tiny model."""

    def __init__(self, tiny_model: TinyModel) -> None:
        self._tiny_model = tiny_model
        self._config = tiny_model.config
        self._toggled = cache(self._toggled_by)

    def _toggled_by(self, key: str) -> set[str]:
        return reference.parameter_names(self._config) ^ reference.parameter_names(
            self._config | {key: not self._config[key]}
        )

    def _switch(self, weight: str, is_on: bool) -> str:
        """Returns code for whether a matrix has a bias: the config key that toggles it, or else a constant."""
        ending = ".".join(weight.split(".")[-2:-1]) + ".bias"
        keys = (key for key, value in self._config.items() if value is is_on and "bias" in key)
        key = next((key for key in keys if any(name.endswith(ending) for name in self._toggled(key))), None)
        return f'hf.get("{key}", {is_on})' if key else str(is_on)

    def attention(self, tensors: Tensors, has_norms: bool) -> Iterator[Recipe]:
        """Yields attention recipes. `has_norms` says whether the branch contains norms, as with QK norm."""
        if any("kv_a_proj" in name for name in tensors):
            yield from self._latent(next(iter(tensors)).partition(".")[0])
            return
        modules = {name.rpartition(".")[0] for name in tensors}
        named = {
            ours: m
            for ours, words in _ATTENTION_WORDS.items()
            for m in modules
            if re.fullmatch(words, m.partition(".")[2].lower())
        }
        first = named.get("q", named.get("{q,k,v}", ""))
        sinks = [name for name in tensors if name.endswith("sinks")]
        dim = self._config.get("head_dim") or WIDTH // 4
        bias, out_bias = (self._switch(f"{m}.weight", f"{m}.bias" in tensors) for m in (first, named.get("out", "")))
        has_own_gate = "q" in named and tensors.get(f"{first}.weight", (0,))[0] == 8 * dim
        has_scales = f"{named.get('q_norm')}.weight" in tensors
        is_together = has_scales and tensors[f"{named['q_norm']}.weight"] != (dim,)
        head_norm = f"replace(norm, size=dim{'' if has_scales else ', learned=False'})" if has_norms else None
        fixed = {"bias": bias, "out_bias": None if out_bias == bias else out_bias, "head_norm": head_norm}
        fixed |= {
            "norms_heads_together": _true(is_together),
            "sinks": _true(sinks),
            "gated": _true("gate" in named or has_own_gate),
        }
        scales = [
            form.format(number(key))
            for key in self._tiny_model.numbers(r"(att|query|qk).*(scal|multipl)")
            for form in ("{}", "{} ** -0.5")
        ]
        options: dict[str, list[Any]] = {
            "rotary": [*self._rotaries(), "None"],
            "window": _default_or('hf.optional("sliding_window", int)', bool(self._config.get("sliding_window"))),
            "scale": [None, *scales, "1.0", "1 / dim"],
            "cap": [None, *map(number, self._tiny_model.numbers("att.*cap"))],
            "norms_after_rotary": _default_or("True", has_norms),
            "groups": [1, _KV_HEADS] if "{q,k,v}" in named else [1],
        }
        for picked in combinations(options):
            rows = [Row("sinks", name) for name in sinks]
            groups = picked.pop("groups")
            for ours, theirs in named.items():
                rows += _attention_rows("{q,gate}" if ours == "q" and has_own_gate else ours, theirs, groups)
            kept = [row for row in rows if row.theirs in tensors]
            yield Recipe(CallCode("AttentionShape.read", ("hf",), picked | fixed), _under("attention", *kept))

    def _rotaries(self) -> list[str]:
        parameters = self._config.get("rope_parameters") or {}
        kinds = [f', "{kind}"' for kind, x in parameters.items() if isinstance(x, dict) and kind.isidentifier()] or [""]
        layouts = ["", ", interleaved=True"]
        layouts += [f"{layout}, at_end=True" for layout in layouts if "partial_rotary_factor" in str(self._config)]
        return [f"Rotary.read(hf, dim{kind}{layout})" for layout in layouts for kind in kinds]

    def _latent(self, module: str) -> Iterator[Recipe]:
        rotaries = [
            None,
            *(f'Rotary.read(hf, hf.get("qk_rope_head_dim"), interleaved={x}, at_end=True)' for x in (False, True)),
        ]
        for picked in combinations({"rotary": rotaries, "epsilon": [None, "norm.epsilon"]}):
            yield Recipe(CallCode("LatentShape.read", ("hf",), picked), _under("", hf_latent(module)))

    def mlp(self, tensors: Tensors) -> Iterator[Recipe]:
        """Yields recipes for a dense MLP, or for a mixture of experts if some tensors are per expert."""
        routed = {
            name: shape for name, shape in tensors.items() if "{e}" in name or (len(shape) == 3 and shape[0] == EXPERTS)
        }
        if not routed:
            for activation, (call, rows) in itertools.product(self._activations(), self._dense(tensors, "mlp")):
                yield Recipe(call._replace(keywords={**call.keywords, "activation": activation}), rows)
            return
        rest = {name: shape for name, shape in tensors.items() if name not in routed}
        rows = []
        router = next((name for name, shape in rest.items() if shape in ((EXPERTS, WIDTH), (WIDTH, EXPERTS))), "")
        for name, shape in [*rest.items()]:
            ours, axes = _router_place(name, shape, router)
            if ours and rest.pop(name):
                rows.append(Row(f"mlp.{ours}", name, axes))
        placed = {row.ours for row in rows}
        fixed = {
            "bias": _true("mlp.router.bias" in placed),
            "balancing_bias": _true("mlp.router.balancing_bias" in placed),
        }
        switches = [
            f'hf.get("{key}", {x})'
            for key, x in self._config.items()
            if type(x) is bool and re.search("norm.*(top|prob)|renorm", key)
        ]
        groups = {"groups": 'hf.get("n_group")', "groups_chosen": 'hf.get("topk_group")'}
        options: dict[str, list[Any]] = {
            "experts": self._experts(routed),
            "shared": self._dense(rest, "mlp.shared") if rest else [(None, ())],
            "score": [None, '"sigmoid"'],
            "normalized": [*switches, None, "False"],
            "scale": [*map(number, self._tiny_model.numbers("(rout|moe|expert).*scal")), None],
            "grouping": [groups | {"group_votes": "2"}, groups, {}] if (self._config.get("n_group") or 1) > 1 else [{}],
            "weights_inputs": [None, "True"],
        }
        for picked in combinations(options):
            (expert, expert_rows) = picked.pop("experts")
            (shared, shared_rows) = picked.pop("shared")
            outer = {
                "gates_shared": _true("mlp.shared_gate.kernel" in placed),
                "weights_inputs": picked.pop("weights_inputs"),
            }
            router_call = CallCode("RouterShape.read", ("hf",), {**picked.pop("grouping"), **picked, **fixed})
            keywords = {"router": router_call, "expert": expert, "shared": shared, **outer}
            yield Recipe(CallCode("ExpertsShape", (), keywords), (*rows, *expert_rows, *shared_rows))

    def _activations(self) -> list[str | None]:
        return [None, *(f'"{name}"' for name in ACTIVATIONS)]

    def _sized(self, hidden: int, is_expert: bool, **keywords: Any) -> list[CallCode]:
        """Returns MLP calls of size `hidden`: from a key with that value, or a key times the shared expert count."""
        keys = self._tiny_model.numbers("intermediate|ffn|inner|d_ff")
        calls = []
        for key, size in keys.items():
            named = {"size": None if key == "intermediate_size" else f'"{key}"'}
            counts = (
                name for name, count in self._tiny_model.numbers("shared_experts?$").items() if count * size == hidden
            )
            products = [] if is_expert else [f'hf.get("{key}") * hf.get("{name}")' for name in counts]
            sizes = [*products, None] if size == hidden else [*products]
            calls += [CallCode("MlpShape.read", ("hf",), named | {"hidden": x} | keywords) for x in sizes]
        return calls

    def _dense(self, tensors: Tensors, ours: str) -> list[tuple[CallCode, tuple[Row, ...]]]:
        matrices = {name: shape for name, shape in tensors.items() if len(shape) == 2 and name.endswith(".weight")}
        found = []
        for hidden, rows in _arrangements(matrices):
            biases = [
                Row(x.ours.replace(".kernel", ".bias"), x.theirs.removesuffix("weight") + "bias", _bias_axes(x.axes))
                for x in rows
            ]
            is_biased = biases[0].theirs in tensors
            bias = self._switch(rows[0].theirs, is_biased)
            keywords = {"bias": None if bias == "False" else bias, "gated": None if "gate" in rows[0].ours else "False"}
            placed = _under(ours, *rows, *(biases if is_biased else ()))
            found += [(call, placed) for call in self._sized(hidden, ours == "mlp", **keywords)]
        return found

    def _experts(self, tensors: Tensors) -> list[tuple[CallCode, tuple[Row, ...]]]:
        if all("{e}" in name for name in tensors):
            return self._dense(tensors, "mlp")
        found = []
        for is_transposed in (False, True):  # Some models store each expert as [inputs, outputs].
            matrices = {name: shape[:0:-1] if is_transposed else shape[1:] for name, shape in tensors.items()}
            for hidden, rows in _arrangements(matrices):
                placed = tuple(
                    Row(f"mlp.{row.ours}", row.theirs, _for_all_experts(row.axes, is_transposed)) for row in rows
                )
                found += [
                    (call, placed)
                    for call in self._sized(hidden, True, gated=None if "gate" in rows[0].ours else "False")
                ]
        return found


def _under(ours: str, *rows: Row | Under) -> tuple[Row, ...]:
    return tuple(row for row in Under(ours, "", *rows).rows if isinstance(row, Row))


def _true(condition: Any) -> str | None:
    return "True" if condition else None


def _default_or(code: str, is_possible: bool) -> list[str | None]:
    return [None, code] if is_possible else [None]


def _attention_rows(ours: str, theirs: str, groups: Any) -> list[Row]:
    if ours.endswith("norm"):
        return [Row(f"{ours}.scale", f"{theirs}.weight"), Row(f"{ours}.bias", f"{theirs}.bias")]
    axes = {
        "out": (FROM_HEADS, ""),
        "{q,gate}": ("(heads part dim) embed -> part embed heads dim", "(heads part dim) -> part heads dim"),
    }
    kernel, bias = axes.get(ours, (TO_HEADS, _HEADS))
    groups = groups if ours == "{q,k,v}" else None
    return [
        Row(f"{ours}.kernel", f"{theirs}.weight", kernel, groups=groups),
        Row(f"{ours}.bias", f"{theirs}.bias", bias, groups=groups),
    ]


def _router_place(name: str, shape: Shape, router: str) -> tuple[str, str]:
    if name == router:
        return "router.kernel", TRANSPOSED if shape[0] == EXPERTS else ""
    if shape in ((EXPERTS,), (1, EXPERTS)):
        ours = "router.bias" if name == router.removesuffix("weight") + "bias" else "router.balancing_bias"
        return ours, "1 expert -> expert" if len(shape) > 1 else ""
    return ("shared_gate.kernel", TRANSPOSED) if shape == (1, WIDTH) else ("", "")


def _arrangements(matrices: Tensors) -> Iterator[tuple[int, list[Row]]]:
    """Yields each way to assign matrices to gate, up and down, by shape. Names only set the order of tries."""
    downs = [name for name, shape in matrices.items() if shape[0] == WIDTH]
    if len(downs) != 1:
        return
    hidden = matrices[downs[0]][1]
    down = Row("down.kernel", downs[0], TRANSPOSED)
    inputs = sorted((name for name in matrices if name != downs[0]), key=lambda name: ("gate" not in name, name))
    shapes = [matrices[name] for name in inputs]
    if shapes == [(hidden, WIDTH)]:
        yield hidden, [Row("up.kernel", inputs[0], TRANSPOSED), down]
    elif shapes == [(hidden, WIDTH)] * 2:
        for gate, up in itertools.permutations(inputs):
            yield hidden, [Row("gate.kernel", gate, TRANSPOSED), Row("up.kernel", up, TRANSPOSED), down]
    elif shapes == [(2 * hidden, WIDTH)]:
        for merged, parts in itertools.product(("(part mlp)", "(mlp part)"), ("{gate,up}", "{up,gate}")):
            yield hidden, [Row(f"{parts}.kernel", inputs[0], f"{merged} embed -> part embed mlp"), down]


def _bias_axes(axes: str) -> str:
    return "mlp -> mlp" if axes == TRANSPOSED else axes.replace(" embed", "")


def _for_all_experts(axes: str, is_transposed: bool) -> str:
    theirs, ours = axes.split(" -> ")
    outputs, _, inputs = theirs.rpartition(" ")
    ours = ours.replace("part ", "part expert ") if "part" in ours else f"expert {ours}"
    return f"expert {f'{inputs} {outputs}' if is_transposed else theirs} -> {ours}"
