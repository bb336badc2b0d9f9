"""Defines the decoder-only language model: embeddings, a stack of a family's blocks, and a final norm."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.config.block_diffusion import BLOCK_KEYS, Blocks, read_blocks
from maxdeck.engine.config.schema import LayerLossConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher
from maxdeck.engine.layers.base import Build, Context, Reports
from maxdeck.engine.layers.cache import KeyValueSpec
from maxdeck.engine.layers.gated_deltanet import GatedDeltaNet
from maxdeck.engine.layers.head import Embedding, Head
from maxdeck.engine.layers.mtp import MTP_PREFIX, MtpLayer
from maxdeck.engine.layers.multimodal.towers import Media, Towers, media_embeddings
from maxdeck.engine.layers.norm import Norm, NormShape, apply_norm
from maxdeck.engine.layers.stack import Stack
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.plan.remat import LAYER_INPUT
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Ignore, Row, Under

SCORE = "score"  # The name and the role of a reward model's head.


@dataclass(frozen=True)
class DecoderShape:
    """Describes a whole model's architecture. `layers` has one shape per layer, for the family's block."""

    vocabulary: int
    layers: tuple[Hashable, ...]
    norm: NormShape
    tied: bool = False  # The output projection shares the embedding table.
    learned_positions: int | None = None  # The size of a table of absolute position embeddings.
    init_std: float = 0.02
    embed_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # The final logit softcap.
    has_final_norm: bool = True
    stored_predictor: int | None = None  # The index of an MTP layer that published files hold but the model omits.
    predictors: int = 0  # The number of multi-token prediction (MTP) layers.
    readout: Any = None  # With hyper-connections: the shape of the module that merges its `count` residual streams.
    layer_inputs: Any = None  # The shape of a module that makes per-layer inputs from the tokens and their embeddings.
    blocks: Blocks | None = None  # The settings of block diffusion, for a model that decodes that way.
    towers: Towers = ()
    has_score: bool = False  # A reward model has a head with one output, in place of the output projection.

    @staticmethod
    def read(
        hf: HfConfig, layers: tuple[Hashable, ...], norm: NormShape, tied: bool = False, **rest: Any
    ) -> "DecoderShape":
        """Reads the keys that all families share. `tied` is the family's default for `tie_word_embeddings`."""
        tied = hf.get("tie_word_embeddings", tied)
        init_std = hf.get("initializer_range", 0.02)
        rest["predictors"] = hf.optional("mtp_num_layers", int) or 0
        rest["blocks"] = read_blocks(hf.values)
        hf.ignore(*BLOCK_KEYS)
        predictor = len(layers) if hf.get("num_nextn_predict_layers", 0) else None
        return DecoderShape(
            hf.get("vocab_size"), layers, norm, tied, init_std=init_std, stored_predictor=predictor, **rest
        )


class DecoderOutput(NamedTuple):
    """Holds a forward pass's hidden states and the layers' reports."""

    hidden: Array  # [batch, length, embed]. Logits exist only inside the loss and the sampler: see `Head`.
    residual: Array  # The last layer's output, before the final norm.
    reports: dict[str, Reports]


class Decoder(nnx.Module):
    """Computes hidden states from tokens. `head` then turns those into logits or a loss."""

    def __init__(self, shape: DecoderShape, block: Callable[[Any, Build], nnx.Module], build: Build) -> None:
        if shape.towers and (shape.blocks or build.layout.mesh.shape["pipeline"] > 1):
            what = "Block diffusion" if shape.blocks else "A pipeline"
            raise InputError(
                f"{what} is not supported for a model with vision or audio towers. "
                "Set use_multimodal=false to leave them out."
            )
        build = replace(build, init_std=shape.init_std, causal_block=shape.blocks.size if shape.blocks else 0)
        self.shape = shape
        self.build = build
        width = shape.norm.size
        positions = shape.learned_positions
        self.embed = Embedding("vocab", shape.vocabulary, width, build)
        self.positions = Embedding("positions", positions, width, build) if positions else None
        self.layers = Stack(shape.layers, block, build)
        self.layer_inputs = shape.layer_inputs.make(build) if shape.layer_inputs else None
        self.readout = shape.readout.make(build) if shape.readout else None
        self.final_norm = Norm(shape.norm, build) if shape.has_final_norm else None
        self.unembed = None if shape.tied else Embedding("vocab", shape.vocabulary, width, build)
        exact = replace(build, weight_dtype="float32")
        self.score = exact.weight(SCORE, None, labels=1, embed=width) if shape.has_score else None
        if shape.predictors and (shape.readout or shape.layer_inputs or shape.logit_scale != 1 or positions):
            raise InputError(
                "mtp_num_layers is not supported for a model with hyper-connections, per-layer inputs, "
                "learned position embeddings or scaled logits. Remove it."
            )
        self.predictors = nnx.List(
            [MtpLayer(last, block, shape.norm, build) for last in shape.layers[-1:] * shape.predictors]
        )
        if shape.blocks and (
            shape.predictors or not all(_has_only_full_attention(block) for _, block in self.layers.blocks())
        ):
            raise InputError(
                "Block diffusion needs full attention in every layer: no windows, sparse attention, recurrent layers "
                "or mtp_num_layers. Take another model, or remove training_objective."
            )
        plain = replace(build, unlike=(), dropout_rate=0.0, losses=LayerLossConfig())
        self.towers = nnx.Dict({name: tower.make(plain) for name, tower in shape.towers})

    def with_media(self, ctx: Context, media: Media | None) -> Context:
        """Runs the towers on `media`, and returns the context with their embeddings."""
        if media is None:
            return ctx
        return replace(
            ctx, coordinates=media.coordinates, ahead=media.ahead, inserted=media_embeddings(self.towers, media)
        )

    def __call__(self, ctx: Context) -> DecoderOutput:
        """Runs the model on whole sequences. Decoding runs it over a KV cache: see `infer/forward.py`."""
        x, reports = self.layers(*self.before_layers(ctx))
        hidden = self.build.dropout(self.after_layers(x), _with_outer_key(ctx), "final")
        return DecoderOutput(hidden, x, reports)

    def predict_further(self, depth: int, hidden: Array, ctx: Context) -> DecoderOutput:
        """Runs the MTP layer at `depth`. `ctx` holds the tokens that `hidden` predicts."""
        hidden, x, reports = self.predictors[depth](hidden, self.embedded(ctx.tokens), ctx)
        return DecoderOutput(hidden, x, {f"{MTP_PREFIX}{depth}.{label}": layer for label, layer in reports.items()})

    @jax.named_scope("after_step")
    def after_step(self, reports: dict[str, Reports]) -> Reports:
        """Lets modules update themselves from their reports, summed over the batch. Returns their metrics."""
        logged = self.layers.summary(reports)
        self.layers.after_step(reports)
        for depth, predictor in enumerate(self.predictors):
            predictor.layers.after_step({"0": reports[f"{MTP_PREFIX}{depth}.0"]})
        return logged

    def embedded(self, tokens: Array) -> Array:
        """Returns the tokens' scaled embeddings."""
        return self.embed(tokens) if self.shape.embed_scale == 1 else self.embed(tokens) * self.shape.embed_scale

    def before_layers(self, ctx: Context) -> tuple[Array, Context]:
        """Returns the first layer's input and the context for the layers."""
        x = self.embedded(ctx.tokens)
        if ctx.inserted:
            x = jnp.where(ctx.inserted.where[..., None], ctx.inserted.vectors[0], x)
        if self.positions is not None:
            x += self.positions(ctx.positions)
        layers_key = None if ctx.key is None else jax.random.split(ctx.key)[1]
        x = self.build.dropout(x, _with_outer_key(ctx), "embeddings")
        own = None if self.layer_inputs is None else self.layer_inputs(ctx.tokens, x)
        if self.shape.readout:
            x = jnp.repeat(x[:, :, None], self.shape.readout.count, 2)
        return x, replace(ctx, key=layers_key, own=own)

    def after_layers(self, x: Array) -> Array:
        """Merges any residual streams, and applies the final norm and `logit_scale`."""
        x = apply_norm(self.final_norm, x if self.readout is None else self.readout(x))
        return x if self.shape.logit_scale == 1 else x * self.shape.logit_scale

    @property
    def head(self) -> Head:
        """Returns the output projection, which computes logits and losses from hidden states."""
        if self.score is not None:
            raise InputError(
                "This is a reward model, which scores texts and predicts no tokens. Give it to `maxdeck rl` as "
                "reward_model_path, or train it further with `maxdeck reward`."
            )
        return Head((self.embed if self.unembed is None else self.unembed).whole(), self.build, self.shape.logit_cap)

    @jax.named_scope("head")
    def scores(self, hidden: Array) -> Array:
        """Returns a reward model's float32 score for each of the hidden states [..., embed]."""
        assert self.score is not None
        return (hidden * self.score[...][0]).sum(-1)

    @property
    def can_share_prefixes(self) -> bool:
        """Returns whether every layer that mixes tokens supports `Context.prefixes`."""
        return not self.shape.blocks and all(_supports_prefixes(block) for _, block in self.layers.blocks())

    def can_mask_prefixes(self, length: int) -> bool:
        """Returns whether rows of this length can share prefixes without being expanded to whole sequences."""
        dispatchers = (_dispatcher_of(block) for _, block in self.layers.blocks())
        return all(each and each.can_mask_prefixes(length) for each in dispatchers)

    def cost(self) -> Cost:
        """Returns the per-token cost of the output projection, and the size of a layer's input."""
        width = self.shape.norm.size
        streams = self.shape.readout.count if self.shape.readout else 1
        outputs = 1 if self.shape.has_score else (1 + len(self.predictors)) * self.shape.vocabulary
        return Cost(2 * outputs * width, name=LAYER_INPUT, named=width * streams)


def _dispatcher_of(block: Any) -> AttentionDispatcher | None:
    """Returns a block's dispatcher if it mixes tokens by dense attention alone. Any other mixer caches a state."""
    attending = getattr(getattr(block, "attention", None), "attending", None)
    if not isinstance(attending, AttentionDispatcher) or attending.indexer or not hasattr(block, "cache_spec"):
        return None
    return attending if all(isinstance(part, KeyValueSpec) for part in jax.tree.leaves(block.cache_spec())) else None


def _has_only_full_attention(block: Any) -> bool:
    attending = _dispatcher_of(block)
    return bool(attending and not attending.window and len(jax.tree.leaves(block.cache_spec())) == 1)


def _supports_prefixes(block: Any) -> bool:
    mixer = getattr(block, "attention", None)
    if type(mixer) is GatedDeltaNet:
        return bool(jax.tree.leaves(block.cache_spec()) == jax.tree.leaves(mixer.cache_spec()))
    return _dispatcher_of(block) is not None


def hf_ignored_mtp_layer(shape: DecoderShape) -> Ignore:
    """Ignores the MTP layer that some checkpoints number after the model's last layer."""
    return Ignore(f"model.layers.{shape.stored_predictor}.*", "the multi-token prediction layer")


def _with_outer_key(ctx: Context) -> Context:
    """Returns the context for dropout outside the layers, which have the other half of its key."""
    return ctx if ctx.key is None else replace(ctx, key=jax.random.split(ctx.key)[0])


HF_ENDS = Under(
    "",
    "",
    Row("embed.table", "model.embed_tokens.weight", also=("lm_head.weight",)),
    Row("final_norm.scale", "model.norm.weight"),
    Row("unembed.table", "lm_head.weight"),
    Ignore("*.rotary_emb.inv_freq", "older checkpoints store the rotary frequencies, which the config gives"),
    Ignore("*mtp*", "multi-token prediction layers"),
)
