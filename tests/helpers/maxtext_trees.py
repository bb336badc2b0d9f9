"""Checkpoints in MaxText's trees, written by Orbax from transformers' weights without any of our tables."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def maxtext_weights(model, *, folds_query=True, interleaves=False, scanned=True):
    """Of a Llama or a Qwen3, by dotted path."""
    config, theirs = model.config, {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    width, dim = config.hidden_size, config.head_dim
    order = np.arange(dim).reshape(2, -1).T.ravel() if interleaves else np.arange(dim)

    def layer(n):
        def weight(name):
            return theirs[f"model.layers.{n}.{name}.weight"]

        q, k, v = (weight(f"self_attn.{name}_proj").T.reshape(width, -1, dim) for name in "qkv")
        found = {
            "pre_self_attention_layer_norm.scale": weight("input_layernorm"),
            "post_self_attention_layer_norm.scale": weight("post_attention_layernorm"),
            "self_attention.query.kernel": q[..., order] / np.float32(dim**0.5 if folds_query else 1),
            "self_attention.key.kernel": k[..., order],
            "self_attention.value.kernel": v,
            "self_attention.out.kernel": weight("self_attn.o_proj").T.reshape(-1, dim, width),
        }
        for stored, name in (("wi_0", "gate"), ("wi_1", "up"), ("wo", "down")):
            found[f"mlp.{stored}.kernel"] = weight(f"mlp.{name}_proj").T
        for name in ("query", "key") if config.model_type == "qwen3" else ():
            found[f"self_attention.{name}_norm.scale"] = weight(f"self_attn.{name[0]}_norm")
        return found

    layers = [layer(n) for n in range(config.num_hidden_layers)]
    weights = {f"decoder.layers_{n}.{name}": x for n, found in enumerate(layers) for name, x in found.items()}
    if scanned:
        weights = {f"decoder.layers.{name}": np.stack([found[name] for found in layers], 1) for name in layers[0]}
    weights |= {"token_embedder.embedding": theirs["model.embed_tokens.weight"]}
    weights |= {"decoder.decoder_norm.scale": theirs["model.norm.weight"]}
    return weights | ({} if config.tie_word_embeddings else {"decoder.logits_dense.kernel": theirs["lm_head.weight"].T})


def under(prefix, leaves, suffix=""):
    return {prefix + name + suffix: leaf for name, leaf in leaves.items()}


def save_item(folder, leaves, *, devices=1, use_zarr3=True, use_ocdbt=True):
    mesh = Mesh(np.array(jax.devices()[:devices]), ["fsdp"])

    def placed(leaf):
        is_split = np.ndim(leaf) > 0 and len(leaf) % devices == 0
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec("fsdp") if is_split else PartitionSpec()))

    tree = unflatten_dict({name: placed(leaf) for name, leaf in leaves.items()}, sep=".")
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    ocp.Checkpointer(handler).save(Path(folder).resolve(), tree)


def restored(folder):
    """By Orbax, as NumPy arrays by dotted path."""
    tree = ocp.PyTreeCheckpointer().restore(Path(folder).resolve())
    leaves = jax.tree.leaves_with_path(tree | {"nnx_aux": None})  # Random keys are no arrays.
    return {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf) for path, leaf in leaves}
