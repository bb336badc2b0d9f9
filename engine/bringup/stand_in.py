"""A tiny model of the same architecture, with random weights, on which options are tried. No weights are fetched.

Its sizes all differ, and so do its constants, so that a measured value names the key that it came from.
"""

import json
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.verify import reference
from maxdeck.engine.weight_maps.hf_config import HfConfig

WIDTH = 64
VOCABULARY = 101
EXPERTS = 12
_SPELLINGS = {  # The names that the shared blocks read, and others that configs use for them.
    "hidden_size": r"d_model|n_embd|dim",
    "num_hidden_layers": r"n_layers?|num_layers",
    "num_attention_heads": r"n_heads?|num_heads",
    "num_key_value_heads": r"n(um)?_kv_heads",
    "head_dim": r"kv_channels|attention_head_dim",
    "intermediate_size": r"ffn_dim|ffn_hidden_size|n_inner|d_ff",
    "rms_norm_eps": r"\w*norm\w*_eps(ilon)?",
    "hidden_act": r"hidden_activation|activation(_function)?|mlp_hidden_act",
    "num_experts": r"(moe_)?(num|n)_(local_|routed_)?experts",
    "num_experts_per_tok": r"moe_k|moe_top_?k|top_k_experts|num_experts_per_token",
}
_SMALL = {"num_experts": EXPERTS, "sliding_window": 5, "kv_lora_rank": 20, "q_lora_rank": 28, "v_head_dim": 10}
_SMALL |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "vocab_size": VOCABULARY, "hidden_size": WIDTH}
_MLP_SIZE = re.compile(r"intermediate|ffn_(dim|hidden)|n_inner|d_ff")
_CONSTANT = re.compile(r"multipl|scal|cap|eps")


def full_config(config: Architecture) -> Architecture:
    """With transformers' defaults, and only such keys as can be written in Python."""
    whole = json.loads(reference.completed(config).to_json_string(use_diff=False), parse_constant=lambda _: None)
    return {name: x for name, x in whole.items() if is_name(name)}


def is_name(key: str) -> bool:
    return key.isidentifier() and not keyword.iskeyword(key) and key[0] != "_"


def aliases_of(config: Architecture) -> dict[str, str]:
    found = ((usual, name) for usual, others in _SPELLINGS.items() for name in config if re.fullmatch(others, name))
    return {usual: name for usual, name in found if usual not in config and config[name] is not None}


def reading(config: Mapping[str, Any], aliases: Mapping[str, str]) -> HfConfig:
    hf = HfConfig(config)
    hf.alias(**aliases)
    return hf


def shrunk(config: Architecture, aliases: Mapping[str, str]) -> Architecture:
    """Keeps every layer, and whichever sizes were equal to what they might be derived from."""
    hf = reading(config, aliases)
    heads = hf.get("num_attention_heads")
    kv_heads = hf.get("num_key_value_heads", heads)
    is_derived = hf.get("head_dim", 0) * heads == hf.get("hidden_size")
    sizes = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4 if kv_heads == heads else min(kv_heads, 2)}
    sizes |= {"head_dim": 8 if config.get("kv_lora_rank") else 16 if is_derived else 24, "qk_head_dim": 14}
    sizes |= {"num_experts_per_tok": min(hf.get("num_experts_per_tok", 1), 3)}
    if hf.get("n_group", 1) > 1:
        sizes |= {"n_group": 3, "topk_group": 2 if hf.get("topk_group", 1) < hf.get("n_group") else 3}
    small = {aliases.get(name, name): size for name, size in sizes.items()}
    small |= {name: EXPERTS for name in config if re.fullmatch(_SPELLINGS["num_experts"], name)}
    small |= dict(zip(filter(_MLP_SIZE.search, config), (44, 52, 76, 92, 116, 124), strict=False))
    small = {name: size for name, size in small.items() if type(config.get(name)) is int and config[name] > 0}
    ids = {name: None if x is None else 2 * ("eos" in name) for name, x in config.items() if name.endswith("_token_id")}
    return config | small | ids | {"dtype": "float32"}


def with_distinct_constants(config: Architecture) -> Architecture:
    """Also large enough to be seen, as an epsilon of a millionth or a cap of 50 would not be."""
    names = [name for name, x in config.items() if _CONSTANT.search(name) and type(x) in (int, float) and x > 0]
    distinct = {name: 1.13 + 0.17 * n if type(config[name]) is float else 3 + 2 * n for n, name in enumerate(names)}
    distinct |= {name: distinct[name] / 50 for name in names if "eps" in name}
    distinct |= {
        name: distinct[name] / 4
        for name in names
        if type(config[name]) is float and config[name] < 0.5 and "eps" not in name
    }
    return config | distinct


@dataclass(frozen=True)
class StandIn:
    config: Architecture
    aliases: dict[str, str]
    tensors: Reader  # As transformers saves them.
    parameters: dict[str, np.ndarray]  # As it names them in memory.
    ids: np.ndarray
    trace: reference.Trace

    @staticmethod
    def of(config: Architecture, aliases: dict[str, str], folder: Path) -> "StandIn":
        ids = np.random.default_rng(0).integers(3, VOCABULARY, (1, 24), np.int32)
        try:
            model = reference.randomised(config)
            trace = reference.trace(model, ids)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot run a small model of this type: {first_line(error)}") from error
        reference.save(model, folder)
        return StandIn(
            config, aliases, open_tensors(HuggingFaceModel("", folder)), reference.weights(model), ids, trace
        )

    @property
    def hf(self) -> HfConfig:
        return reading(self.config, self.aliases)

    def numbers(self, pattern: str) -> dict[str, float]:
        found = {name: x for name, x in self.config.items() if re.search(pattern, name) and type(x) in (int, float)}
        return {name: x for name, x in found.items() if x > 0 and math.isfinite(x)}

    def saved_name(self, parameter: str) -> str | None:
        """Random values are their own fingerprint."""
        if (value := self.parameters.get(parameter)) is None:
            return None
        alike = [parameter] * (parameter in self.tensors.list()) or [
            n for n, x in self.tensors.list().items() if x.shape == value.shape
        ]
        return next((name for name in alike if np.array_equal(self.tensors.read(name), value)), None)
