"""Declares the keys of the model: its architecture, how it is computed, and its auxiliary losses."""

from typing import Annotated, Literal

from pydantic import Field, SecretStr

from maxdeck.engine.config.fields import (
    Amount,
    BelowOne,
    Count,
    CountOrAll,
    Dtype,
    Positive,
    Section,
    Settings,
    Tag,
    key,
)

MULTIMODAL = "multimodal"  # The key of a shape's towers: see `config.multimodal`.

RematPolicy = Literal[
    "none",
    "minimal_with_context",
    "minimal",
    "save_dot_except_mlpwi",
    "save_dot_with_context_except_mlp",
    "save_dot_except_mlp",
    "save_qkv_proj",
    "save_out_proj",
    "full",
    "minimal_offloaded",
    "qkv_proj_offloaded",
    "custom",
]
AttentionKernel = Literal["splash", "cudnn", "xla", "reference"]
Block = Annotated[Count, Field(multiple_of=128)]
Place = Literal["remat", "device", "offload"]


class ModelConfig(Section):
    """Holds the model's source and its architecture."""

    model_name: str = key(
        "",
        "The architecture: a preset (see `maxdeck models`), or a MODEL to take it from. Post-training and LoRA also "
        "start from that MODEL's weights, unless load_parameters_path is set, or is `none`.",
        Tag.INPUT,
    )
    load_parameters_path: str = key(
        "", "A MODEL whose weights to start from. Without model_name, it gives the architecture too.", Tag.INPUT
    )
    model_file: str = key(
        "", "A Python file of your own that defines FAMILY. It is run as code.", Tag.INPUT, Tag.IN_STEP
    )
    adapter_base_path: str = key("", "The base model of an adapter, if it is not where the adapter says.")
    hf_access_token: SecretStr = key(SecretStr(""), "For gated models; HF_TOKEN works too. Never stored or shown.")
    decoder_block: str | None = key(None, "The family, when no preset or MODEL gives it. Auto: the preset's.")
    base_emb_dim: Count | None = key(None, "Width of the residual stream. Auto: the preset's.")
    base_mlp_dim: Count | None = key(None, "Hidden width of the MLP. Auto: the preset's.")
    base_num_decoder_layers: Count | None = key(None, "The number of layers. Auto: the preset's.")
    base_num_query_heads: Count | None = key(None, "Query heads. Auto: the preset's.", Tag.IN_STEP)
    base_num_kv_heads: Count | None = key(None, "Key and value heads. Auto: the preset's.", Tag.IN_STEP)
    head_dim: Count | None = key(None, "Size of an attention head. Auto: the preset's.")
    vocab_size: Count | None = key(None, "Rows of the embedding table. Auto: the preset's.")
    logits_via_embedding: bool | None = key(None, "Tie the output head to the embedding. Auto: the preset's.")
    normalization_layer_epsilon: Amount | None = key(None, "The norms' epsilon. Auto: the preset's.")
    rope_max_timescale: Positive | None = key(None, "The RoPE base (theta). Auto: the preset's.")
    rope_type: Literal["default", "llama3.1"] | None = key(
        None, "llama3.1 adds that model's rotary scaling, and its order in a MaxText checkpoint. Auto: the preset's."
    )
    normalize_embedding_logits: bool | None = key(
        None, "Whether the MaxText run being loaded divided its tied head's logits. Auto: as MaxText decides."
    )
    trainable_position_size: CountOrAll | None = key(None, "Rows of a learned position table. Auto: the preset's.")
    architecture: Settings = key(
        {},
        "The whole architecture, as a Hugging Face config.json. Set its keys with dots: "
        "architecture.attention_bias=true.",
        Tag.IN_STEP,
    )
    use_multimodal: bool | None = key(
        None,
        "Build a multimodal model's towers as well as its text model. Auto: if media is given, or the run has towers.",
    )
    use_audio: bool | None = key(None, "False leaves out the audio tower. Auto: it is built with the other towers.")

    @property
    def wants_towers(self) -> bool:
        """Returns whether the keys ask for the vision or audio towers."""
        return bool(self.use_multimodal or self.use_audio)

    @property
    def has_towers(self) -> bool:
        """Returns whether the architecture includes towers."""
        return bool(self.architecture.get(MULTIMODAL))


class ComputeConfig(Section):
    """Holds the dtypes, kernels, remat, quantization and dropout."""

    dtype: Dtype | None = key(
        None,
        "The dtype of activations and matmuls. Auto: bfloat16 on accelerators, and on a CPU with AVX512-BF16 "
        "from JAX 0.12; else float32.",
        Tag.RESULT,
        Tag.KEPT,
        Tag.MEASURED,
    )
    weight_dtype: Dtype | None = key(
        None, "The dtype of the stored weights. Auto: float32 if they are trained, else dtype.", Tag.KEPT
    )
    matmul_precision: Literal["default", "high", "highest"] = key(
        "default", "Accelerators round float32 matmul inputs unless this is highest."
    )
    attention: AttentionKernel | None = key(
        None, "The attention kernel. Auto: splash on TPU, cudnn on GPU in bfloat16, else xla.", Tag.MEASURED
    )
    scan_layers: bool | None = key(
        None,
        "Compile repeated layers once, with `lax.scan`. Auto: on a TPU, with remat, or above 32 layers.",
        Tag.TUNED,
        Tag.MEASURED,
    )
    remat_policy: RematPolicy | None = key(
        None,
        "Which activations the backward pass recomputes or offloads. Auto: the fastest policy that fits.",
        Tag.TUNED,
        Tag.MEASURED,
        Tag.TRAINING_ONLY,
    )
    quantization: Literal["int8", "fp8", "mxfp8", ""] = key("", "Do the layers' weight matmuls in 8 bits.", Tag.RESULT)
    weight_quantization: Literal["int8", "int4", "nf4", ""] = key(
        "", "Outside training, or under LoRA: keep the layers' matrices in 8 or 4 bits."
    )
    attention_block: Block | None = key(
        None, "Tokens in a block of splash or xla attention. Auto: 512, or for splash up to 2048.", Tag.TUNED
    )
    expert_tile: Count | None = key(
        None,
        "Rows in a tile of the tiles or megablox kernel; on a TPU at least 128. Auto: by an expert's share.",
        Tag.TUNED,
    )
    loss_chunk_tokens: Count | None = key(
        None, "Tokens on a device whose logits are in memory at once. Auto: 4096, or up to 512 on a CPU.", Tag.TUNED
    )
    dropout_rate: BelowOne = key(
        0.0, "The share of activations that dropout zeroes in training.", Tag.RESULT, Tag.TRAINING_ONLY
    )
    dropout_type: Literal["branch", "layer", "mlp"] | None = key(
        None,
        "branch is GPT-2's dropout; layer and mlp are MaxText's. Auto: MaxText's for the family, from random weights.",
        Tag.RESULT,
        Tag.KEPT,
        Tag.TRAINING_ONLY,
    )
    enable_dropout: bool = key(True, "False turns dropout off whatever its rate.", Tag.TRAINING_ONLY)


class CustomRematConfig(Section):
    """Holds what remat_policy=custom does with each activation."""

    decoder_layer_input: Literal["device", "offload"] = key("device", "Where remat_policy=custom keeps layers' inputs.")
    query_proj: Place = key("remat", "Whether remat_policy=custom recomputes, keeps or offloads the queries.")
    key_proj: Place = key("remat", "Whether remat_policy=custom recomputes, keeps or offloads the keys.")
    value_proj: Place = key("remat", "Whether remat_policy=custom recomputes, keeps or offloads the values.")
    context: Place = key(
        "remat", "Whether remat_policy=custom recomputes, keeps or offloads the attention kernel's result."
    )
    out_proj: Place = key(
        "remat", "Whether remat_policy=custom recomputes, keeps or offloads attention's output projection."
    )
    mlpwi: Place = key(
        "remat", "Whether remat_policy=custom recomputes, keeps or offloads the MLP's hidden activations."
    )
    mlpwo: Place = key("remat", "Whether remat_policy=custom recomputes, keeps or offloads the MLP's output.")


class LayerLossConfig(Section):
    """Holds the keys of load balancing, multi-token prediction, the sparse indexer and QK-Clip."""

    defines_result = True

    load_balance_loss_weight: Amount = key(0.0, "The weight of the experts' auxiliary load-balancing loss.")
    load_balance_scope: Literal["sequence", "batch"] = key(
        "sequence", "Whether the load-balancing loss is computed for each document, or over each microbatch."
    )
    routed_bias_update_rate: Amount = key(
        0.0, "Auxiliary-loss-free balancing: how far each step moves the bias of a router that has one."
    )
    capacity_factor: Annotated[float, Field(ge=-1)] = key(
        -1.0, "In training, drop a row's tokens beyond this many times an expert's even share. -1 drops none."
    )
    mtp_loss_scaling_factor: Amount = key(
        0.1, "The weight of the multi-token prediction loss, from the layers that mtp_num_layers adds."
    )
    indexer_loss_scaling_factor: Amount = key(
        0.0, "The weight of the KL loss that trains sparse attention's indexer, which no other loss reaches."
    )
    indexer_sparse_training: bool = key(
        False, "With the indexer's loss: false is the dense warm-up stage, and true is the sparse stage."
    )
    use_qk_clip: bool = key(
        False, "QK-Clip, as in MuonClip: after each step, rescale the heads whose logits exceeded qk_clip_threshold."
    )
    qk_clip_threshold: Positive = key(100.0, "The largest attention logit that QK-Clip allows.")
