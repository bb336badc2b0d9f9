"""A MaxText key that changes results has MaxText's meaning, or is refused."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

from maxdeck.engine.config import maxtext
from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.load import load_job, merge_settings
from maxdeck.engine.data.dataset import open_dataset
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs import resume
from maxdeck.engine.jobs.resolve import choose_compute
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import array_specs, bind, initial_arrays
from maxdeck.engine.models.registry import read_model_spec
from support import TINY, build, maxdeck, refused, write_jsonl

EXPERTS = "model_name=mixtral-8x7b"


@pytest.mark.parametrize(
    ("key", "job", "harmless"),
    [
        ("checkpoint_todelete_subdir=old", "", "checkpoint_todelete_subdir=None"),
        ("checkpoint_todelete_full_path=/old", "", "checkpoint_todelete_full_path="),
        ("logits_dot_in_fp32=true", "", "float32_logits=true float32_qk_product=true float32_gate_logits=true"),
        ("param_scan_axis=0", "", "param_scan_axis=1"),
        ("fused_qkv=true", "", "fused_qkv=true model_name=gpt3-52k"),
        ("generation_configs={greedy:{eval_top_k:5}}", "", "generate_padding_batch_train=true"),
        ("quantize_router_proj=true", f"{EXPERTS} quantization=int8", "quantize_router_proj=false"),
        ("sparse_matmul=true", f"{EXPERTS} capacity_factor=1", "sparse_matmul=false"),
        ("use_tunix_gradient_accumulation=true", "gradient_accumulation_steps=2", "use_tunix_gradient_accumulation=0"),
        ("packing_max_segments_per_sample=25", "grain_file_type=mmap", "packing_max_segments_per_sample=0"),
    ],
)
def test_a_value_that_would_change_the_result_is_refused(key, job, harmless):
    show = ("config", "show", "base.yml")
    assert key.partition("=")[0] in refused(*show, key.replace(":", ": "), *job.split())
    maxdeck(*show, *harmless.split(), *job.split())
    if job:
        maxdeck(*show, key)


UPGRADED_KEYS = ("dropout_type", "muon_include_routers", "muon_newton_schulz", "mu_dtype", "bos_at_cuts")


def test_the_notice_lists_the_keys_that_were_changed():
    table = maxtext.table()
    copy = dict.fromkeys(maxtext.without_effect(), False) | table["no_effect_defaults"] | table["not_built"]
    changed = {name: 4096 for name in copy if name.startswith("sa_block_")} | {"megablox": False, "dump_jaxpr": True}
    Path("theirs.yml").write_text(yaml.safe_dump(copy | changed))
    (line,) = [x for x in maxdeck("config", "show", "theirs.yml").err.splitlines() if "no effect here" in x]
    assert set(line.partition("here: ")[2].partition(".")[0].split(", ")) == changed.keys()


def settled(family, **keys):
    sizes = {"max_target_length": 8, "global_batch_size": 1, "dtype": "float32"}
    config = merge_settings({}, {"architecture": tiny_configs()[family], **sizes, **keys})
    return choose_compute(config, read_model_spec(config.model.architecture), build().layout)[0]


def test_automatic_keys_take_maxtexts_values():
    keys = {"opt_type": "muon", "dropout_rate": 0.1}
    v4, qwen = settled("deepseek_v4", **keys).flat(), settled("qwen3", **keys, weight_dtype="bfloat16").flat()
    assert [v4[name] for name in UPGRADED_KEYS[:4]] == ["layer", True, "hybrid", None]
    assert [qwen[name] for name in UPGRADED_KEYS[:4]] == ["mlp", True, "standard", "bfloat16"]
    with pytest.raises(InputError, match="dropout_type=branch"):
        settled("qwen3", dropout_rate=0.1, load_parameters_path="pretrained", model_name="qwen3-0.6b", head_dim=8)


def test_a_config_stored_before_those_keys_keeps_its_meaning():
    keys = {"opt_type": "muon", "dropout_rate": 0.1, "weight_dtype": "bfloat16", "global_batch_size": 1}
    config = merge_settings({}, keys | {"grain_packing_type": "concat_then_split"})
    stored = {name: x for name, x in config.flat().items() if name not in UPGRADED_KEYS} | {"mu_dtype": None}
    record = {"config": stored, "hardware": {"devices": 1}, "held_out_documents": 0}
    resumed = resume.with_stored_choices(config, record, None)
    for found in (merge_settings(stored, {}), resumed, resume.with_inherited_choices(config, record)):
        assert [found.flat()[name] for name in UPGRADED_KEYS] == ["branch", False, "standard", "float32", False]
    assert not resume.result_changes(resumed, record)


@pytest.mark.parametrize(("kind", "shared_masks"), [("branch", 0), ("mlp", 3), ("layer", 4)])
def test_maxtexts_dropout_has_one_mask_along_the_sequence(kind, shared_masks, monkeypatch):
    model_spec = read_model_spec(tiny_configs()["llama2"] | {"num_hidden_layers": 1})
    model, masks = model_spec.build(build(dropout_rate=0.5, dropout_type=kind, attention="reference")), []
    tokens = jnp.arange(8)[None]
    ctx, dropout = Context(tokens, tokens, jnp.ones_like(tokens), jax.random.key(0)), Context.dropout

    def recorded(self, x, *arguments, **options):
        with jax.ensure_compile_time_eval():  # A layer is traced on its own, so a tracer could not leave it.
            masks.append(dropout(replace(self, key=ctx.key), jnp.ones(x.shape), *arguments, **options))
        return x

    monkeypatch.setattr(Context, "dropout", recorded)
    jax.eval_shape(lambda arrays: bind(model, arrays)(ctx), initial_arrays(array_specs(model), 0))
    assert sum(bool((mask == mask[:, :1]).all()) for mask in masks) == shared_masks
    assert any(mask.shape[-1] == model_spec.shape.layers[0].mlp.hidden for mask in masks) == (kind != "branch")


@pytest.mark.parametrize(("keys", "has_bos"), [([], True), (["bos_at_cuts=false"], False), (["add_bos=false"], False)])
def test_concat_then_split_opens_each_row_with_bos(keys, has_bos):
    write_jsonl("data.jsonl", [{"text": "abcdefghij" * 20}])
    config = load_job([*TINY, "dataset_path=data.jsonl", "grain_packing_type=concat_then_split", *keys])
    batch = next(iter(open_dataset(config.updated(data_streams=1), ByteTokenizer()).batches()))
    before_the_cuts = batch.targets[:-1, -1]
    assert np.array_equal(batch.tokens[1:, 0], [ByteTokenizer.bos_id] * 3 if has_bos else before_the_cuts)
    assert np.array_equal(batch.tokens[:, 1:], batch.targets[:, :-1])
