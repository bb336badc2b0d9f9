"""Every setting, in typed sections. A field's name is its flat key; None means "choose automatically"."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr

from maxdeck.engine.config import values
from maxdeck.engine.config.data import BatchConfig, DataConfig
from maxdeck.engine.config.fields import (
    Amount,
    BelowOne,
    Count,
    CountOrAll,
    Fraction,
    Int,
    Names,
    Section,
    Seed,
    key,
)
from maxdeck.engine.config.post_training import DistillConfig, DpoConfig, LoraConfig, RlConfig
from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.config.shape import MULTIMODAL
from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.pipelines import is_video

Role = Literal["matrix", "embedding", "router", "convolution", "norm", "bias", "adapter"]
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
Block = Annotated[Count, Field(multiple_of=128)]
Dtype = Literal["float32", "bfloat16"]
Place = Literal["remat", "device", "offload"]


class RunConfig(Section):
    run_name: Annotated[str, BeforeValidator(values.folder_name)] = key(
        "", "The run's folder name. Derived from the model, data and optimizer settings when empty."
    )
    base_output_directory: str = key("./runs", "The folder that holds run folders: local, gs:// or s3://.")
    steps: CountOrAll | None = key(
        None, "Optimizer updates in all. Auto: learning_rate_schedule_steps if set, else enough for num_epoch passes."
    )
    eval_interval: Annotated[Int, Field(ge=-1)] | None = key(
        None,
        "Updates between evaluations, which also run before the first and after the last; -1 turns them off. "
        "Auto: a tenth of the run, at least 50, given eval_dataset_path or load_parameters_path; else off.",
    )
    eval_steps: CountOrAll = key(-1, "Batches in each evaluation; -1 takes all the held-out data.")
    init_weights_seed: Seed = key(0, "Seeds the initial weights and dropout.")
    abort_on_nan_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is NaN.")
    abort_on_inf_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is infinite.")
    final_sample_tokens: Seed = key(0, "Tokens to sample from the trained model when the run finishes.")
    prompt: str = key("I love to", "The text that the final sample continues, and `decode`.")


class ModelConfig(Section):
    model_name: str = key("", "The shape: a preset (see `maxdeck models`), or a MODEL to take it from.")
    load_parameters_path: str = key("", "A MODEL to start from. Gives the shape too when model_name is absent.")
    model_file: str = key("", "A Python file of your own that defines FAMILY. It is run as code.")
    adapter_base_path: str = key("", "The base of an adapter, if it is not where the adapter says.")
    hf_access_token: SecretStr = key(SecretStr(""), "For gated models; HF_TOKEN works too. Never stored or shown.")
    decoder_block: str | None = key(None, "The family, when no preset or MODEL gives it. Auto: the preset's.")
    base_emb_dim: Count | None = key(None, "Width of the residual stream. Auto: the preset's.")
    base_mlp_dim: Count | None = key(None, "Hidden width of the MLP. Auto: the preset's.")
    base_num_decoder_layers: Count | None = key(None, "Layers. Auto: the preset's.")
    base_num_query_heads: Count | None = key(None, "Query heads. Auto: the preset's.")
    base_num_kv_heads: Count | None = key(None, "Key and value heads. Auto: the preset's.")
    head_dim: Count | None = key(None, "Size of an attention head. Auto: the preset's.")
    vocab_size: Count | None = key(None, "Rows of the embedding table. Auto: the preset's.")
    logits_via_embedding: bool | None = key(None, "Tie the output head to the embedding. Auto: the preset's.")
    normalization_layer_epsilon: Amount | None = key(None, "The norms' epsilon. Auto: the preset's.")
    rope_max_timescale: Annotated[float, Field(gt=0)] | None = key(None, "The rotary base. Auto: the preset's.")
    rope_type: Literal["default", "llama3.1"] | None = key(
        None, "llama3.1 adds that model's rotary scaling, and its order in a MaxText checkpoint. Auto: the preset's."
    )
    normalize_embedding_logits: bool | None = key(
        None, "Whether the MaxText run being loaded divided its tied head's logits. Auto: as MaxText decides."
    )
    trainable_position_size: CountOrAll | None = key(None, "Rows of a learned position table. Auto: the preset's.")
    architecture: Annotated[dict[str, Any], BeforeValidator(values.mapping)] = key(
        {}, "The whole shape, as a Hugging Face config.json. Dots reach its keys: architecture.attention_bias=true."
    )
    use_multimodal: bool | None = key(
        None, "Build a multimodal model's towers, not only its text half. Auto: if media is given, or a run has them."
    )
    use_audio: bool | None = key(None, "False leaves out the tower for audio. Auto: it comes with the others.")

    @property
    def wants_towers(self) -> bool:
        return bool(self.use_multimodal or self.use_audio)

    @property
    def has_towers(self) -> bool:
        return bool(self.architecture.get(MULTIMODAL))


class ComputeConfig(Section):
    dtype: Dtype | None = key(
        None, "Type of activations and matmuls. Auto: bfloat16 on accelerators; on a CPU, whichever is faster."
    )
    weight_dtype: Dtype | None = key(None, "Type of the stored weights. Auto: float32 if they are trained, else dtype.")
    matmul_precision: Literal["default", "high", "highest"] = key(
        "default", "Accelerators round float32 matmul inputs unless this is highest."
    )
    attention: Literal["splash", "cudnn", "xla", "reference"] | None = key(
        None, "The attention kernel. Auto: splash on TPU, cudnn on GPU in bfloat16, else xla."
    )
    scan_layers: bool | None = key(
        None, "Compile repeated layers once, as a loop. Auto: on a TPU, with remat, or above 32 layers."
    )
    remat_policy: RematPolicy | None = key(
        None, "What the backward pass recomputes, from none to full, or offloads. Auto: the least that fits."
    )
    quantization: Literal["int8", "fp8", "mxfp8", ""] = key("", "Do the layers' weight matmuls in 8 bits.")
    weight_quantization: Literal["int8", "int4", "nf4", ""] = key(
        "", "Outside training, or under LoRA: keep the layers' matrices in 8 or 4 bits."
    )
    attention_block: Block | None = key(None, "Tokens in a block of splash or xla attention. Auto: up to 512.")
    expert_tile: Count | None = key(
        None, "Rows in a tile of the experts' matmul; on a TPU at least 128. Auto: by an expert's share."
    )
    loss_chunk_tokens: Count | None = key(
        None, "A device's tokens whose logits exist at once. Auto: 4096; 512 on a CPU."
    )
    dropout_rate: BelowOne = key(0.0, "Dropout on the embeddings and on each residual branch, in training.")
    enable_dropout: bool = key(True, "False turns dropout off whatever its rate.")


class CustomRematConfig(Section):
    decoder_layer_input: Literal["device", "offload"] = key("device", "Where remat_policy=custom keeps layers' inputs.")
    query_proj: Place = key("remat", "What remat_policy=custom does with the queries.")
    key_proj: Place = key("remat", "The same for the keys.")
    value_proj: Place = key("remat", "The same for the values.")
    context: Place = key("remat", "The same for the attention kernel's result.")
    out_proj: Place = key("remat", "The same for attention's output.")
    mlpwi: Place = key("remat", "The same for the MLP's wide activations.")
    mlpwo: Place = key("remat", "The same for the MLP's output.")


class LayerLossConfig(Section):
    load_balance_loss_weight: Amount = key(0.0, "Weight of the loss that spreads tokens over experts.")
    load_balance_scope: Literal["sequence", "batch"] = key(
        "sequence", "Whether that loss asks each document to use all experts evenly, or only each microbatch."
    )
    routed_bias_update_rate: Amount = key(
        0.0, "Balancing without a loss: how far each step moves the bias of a router that has one."
    )
    capacity_factor: Annotated[float, Field(ge=-1)] = key(
        -1.0, "In training, drop a row's tokens beyond this many times an expert's even share. -1 drops none."
    )
    mtp_loss_scaling_factor: Amount = key(0.1, "Weight of the loss of the layers that mtp_num_layers adds.")
    indexer_loss_scaling_factor: Amount = key(
        0.0, "Weight of the loss that teaches sparse attention's indexer, which learns from nothing else."
    )
    indexer_sparse_training: bool = key(
        False, "With that loss: false is the warm-up, in which attention sees every key; true keeps it sparse."
    )
    use_qk_clip: bool = key(False, "MuonClip: after each step, shrink the heads whose scores passed the threshold.")
    qk_clip_threshold: Annotated[float, Field(gt=0)] = key(100.0, "The largest attention score that it lets stand.")


class HardwareConfig(Section):
    hardware: Literal["tpu", "gpu", "cpu"] | None = key(
        None, "Where to run. Auto: this host's accelerator if it has one, else the CPU."
    )
    simulate_devices: Annotated[Int, Field(ge=0, le=512)] = key(0, "Run on this many simulated CPU devices.")
    mesh: Literal["auto", ""] = key("", "auto takes the best of `maxdeck mesh` for the keys that are left open.")
    ici_data_parallelism: CountOrAll = key(1, "Replicas that each hold all the weights. -1 fills the devices.")
    ici_fsdp_parallelism: CountOrAll | None = key(
        None, "Ways to shard the batch, weights and optimizer. -1 fills the devices. Auto: -1, unless another axis is."
    )
    ici_tensor_parallelism: CountOrAll = key(1, "Ways to shard heads, MLP and vocabulary. -1 fills the devices.")
    ici_tensor_sequence_parallelism: CountOrAll = key(1, "The same, and between those the rows' tokens.")
    ici_expert_parallelism: CountOrAll = key(1, "Ways to deal out the experts. For other layers it is FSDP.")
    ici_context_parallelism: CountOrAll = key(1, "Ways to cut each row. See context_parallel_strategy.")
    ici_sequence_parallelism: CountOrAll = key(1, "Ways to cut each row, and in attention the heads instead (Ulysses).")
    ici_pipeline_parallelism: CountOrAll = key(1, "Stages, each with a part of the layers.")
    ici_diloco_parallelism: CountOrAll = key(1, "Replicas that train apart, and meet every diloco_sync_period steps.")
    dcn_data_parallelism: CountOrAll | None = key(None, "Data parallelism across slices. Auto: -1, unless another is.")
    dcn_fsdp_parallelism: CountOrAll = key(1, "FSDP across slices.")
    dcn_tensor_parallelism: CountOrAll = key(1, "Tensor parallelism across slices.")
    dcn_tensor_sequence_parallelism: CountOrAll = key(1, "Tensor and sequence parallelism across slices.")
    dcn_expert_parallelism: CountOrAll = key(1, "Expert parallelism across slices.")
    dcn_context_parallelism: CountOrAll = key(1, "Context parallelism across slices.")
    dcn_sequence_parallelism: CountOrAll = key(1, "Ulysses across slices.")
    dcn_pipeline_parallelism: CountOrAll = key(1, "A pipeline across slices.")
    dcn_diloco_parallelism: CountOrAll = key(1, "DiLoCo across slices.")
    compile_topology: str = key("", "The hardware that `compile` and `mesh` work for without --hardware, as v6e-256.")
    compile_topology_num_slices: CountOrAll = key(-1, "Slices of that hardware; -1 is one.")
    jax_cache_dir: str = key("", "Where compiled programs are kept. Empty: ~/.cache/maxdeck/jax.")


class HostsConfig(Section):
    coordinator_address: Annotated[str, BeforeValidator(values.host_and_port)] = key(
        "", "HOST:PORT of process 0, to join several hosts by hand. TPU pods and Slurm are found without it."
    )
    num_processes: Annotated[Count, Field(le=2**14)] | None = key(None, "The processes that join at that address.")
    process_id: Seed | None = key(None, "This one's number among them, from 0.")
    skip_jax_distributed_system: bool = key(False, "Run on this host alone, even on a pod or under srun.")
    jax_distributed_initialization_timeout: Annotated[Count, Field(le=86400)] = key(
        300, "Seconds to wait for every host to start."
    )
    jax_distributed_heartbeat_timeout: Annotated[Count, Field(le=86400)] = key(
        40, "Seconds of silence after which a host counts as dead, and the job ends."
    )
    elastic_enabled: bool = key(False, "Go on without a host or slice that is lost, and take it back when it returns.")
    elastic_min_slice_count: CountOrAll = key(1, "The fewest slices to train on; off a TPU, hosts. -1 waits for all.")
    elastic_timeout_seconds: Count = key(3600, "How long an elastic job waits while it has too few.")
    elastic_max_retries: Seed = key(10, "How often it starts again after a failure, without a new checkpoint between.")


class ParallelConfig(Section):
    shard_optimizer_over_data: bool = key(False, "ZeRO-1: the data axis shards the optimizer's state and gradients.")
    optimizer_memory_host_offload: bool = key(False, "Keep the optimizer's state in the host's memory.")
    gather_weights_ahead: bool | None = key(
        None, "On a TPU, gather the next layers' weights early. Auto: if they take under a tenth of its memory."
    )
    context_parallel_strategy: Literal["all_gather", "ring", "ulysses"] = key(
        "all_gather", "How attention reaches the other parts of a row. A short window only fetches its halo."
    )
    context_parallel_load_balance: bool = key(True, "Give each shard an early and a late part of the queries.")
    num_pipeline_microbatches: CountOrAll = key(-1, "A multiple of the stages; -1 is as many. More leave less idle.")
    num_pipeline_repeats: CountOrAll = key(-1, "Laps that a microbatch makes of the stages. -1: from the next key.")
    num_layers_per_pipeline_stage: Count | None = key(None, "Layers of a stage in one lap. Auto: all, in a single lap.")
    pipeline_parallel_layers: CountOrAll = key(-1, "Layers in the pipeline; -1 takes the longest run that repeats.")
    custom_mesh_and_rule: str = key("", "A named set of sharding rules, such as ep-as-cp.")
    logical_axis_rules: Annotated[tuple[tuple[str, Names], ...], BeforeValidator(values.rules)] = key(
        (), "Sharding rules of your own: {vocab: [], embed: [fsdp, tensor]}. MaxText's own list has no effect."
    )
    sharding_tolerance: Fraction = key(0.02, "The share of the weights that may stay whole by accident, unreported.")


class DilocoConfig(Section):
    enable_diloco: bool | None = key(None, "False makes the diloco axis plain data parallelism. Auto: if it is over 1.")
    diloco_sync_period: Count = key(36, "Steps from one meeting of the replicas to the next.")
    diloco_outer_lr: Amount = key(0.3, "The outer optimizer's learning rate.")
    diloco_outer_momentum: BelowOne = key(0.9, "The outer optimizer's Nesterov momentum.")
    enable_streaming_diloco: bool = key(False, "Fragments of the model take turns to meet.")
    num_diloco_fragments: Annotated[Int, Field(ge=2)] | None = key(None, "One is all that is in no layer. Auto: 4.")
    use_sequential_layers: bool = key(False, "A fragment is neighbouring layers, rather than every nth.")
    num_communication_overlapping_steps: Seed = key(0, "Steps until the replicas take up a fragment that has met.")
    communication_overlapping_alpha: Fraction = key(0.0, "The share of its own fragment that a replica keeps then.")

    @property
    def fragments(self) -> int:
        return (self.num_diloco_fragments or 4) if self.enable_streaming_diloco else 1

    @property
    def overlap(self) -> tuple[int, float]:
        given = self.num_communication_overlapping_steps, self.communication_overlapping_alpha
        return given if self.enable_streaming_diloco else (0, 0.0)


class OptimizerConfig(Section):
    opt_type: Literal["adamw", "muon", "adafactor", "sgd"] = key("adamw", "The optimizer.")
    trainable_parameters_mask: Names = key((), "Train only weights whose name holds one of these regular expressions.")
    freeze_vision_encoder_params: bool = key(
        True, "In SFT, of the tower for images and video train only the projector."
    )
    freeze_audio_encoder_params: bool = key(True, "The same for audio.")
    learning_rate: Amount = key(3e-5, "The peak learning rate.")
    lr_schedule_type: Literal["cosine", "wsd"] = key("cosine", "After warm-up: a cosine, or stable and then decay.")
    learning_rate_schedule_steps: CountOrAll = key(-1, "Length of the schedule; -1 is steps. Later, the rate is 0.")
    warmup_steps_fraction: Fraction = key(0.1, "The share of the schedule that rises linearly from 0.")
    learning_rate_final_fraction: Fraction = key(0.1, "The last step's rate, as a share of the peak.")
    wsd_decay_steps_fraction: Fraction = key(0.1, "The share of a wsd schedule that decays.")
    wsd_decay_style: Literal["linear", "cosine"] = key("linear", "The shape of a wsd schedule's decay.")
    adam_b1: BelowOne = key(0.9, "Decay of Adam's first moment.")
    adam_b2: BelowOne = key(0.95, "Decay of Adam's second moment.")
    adam_eps: Amount = key(1e-8, "Added to the root of the second moment.")
    adam_eps_root: Amount = key(0.0, "Added to the second moment, under the root.")
    adam_weight_decay: Amount = key(0.1, "Decoupled weight decay, in AdamW and Adafactor.")
    mu_dtype: Dtype | None = key(None, "How Adam's first moment and Muon's momentum are stored. Auto: float32.")
    nu_dtype: Dtype | None = key(None, "How Adam's second moment is stored. Auto: float32.")
    muon_beta: BelowOne = key(0.95, "Decay of Muon's momentum.")
    muon_weight_decay: Amount = key(0.0, "Decoupled weight decay of the matrices that Muon moves.")
    muon_consistent_rms: Annotated[float, Field(gt=0)] | None = key(
        None, "The size of Muon's updates; 0.2 suits AdamW's learning rates. Auto: they shrink as the width grows."
    )
    weight_decay_roles: Annotated[tuple[Role, ...], BeforeValidator(values.listed)] = key(
        ("matrix", "embedding", "router"), "The kinds of weight that decay. Add norm and bias to match MaxText."
    )
    gradient_clipping_threshold: Amount = key(1.0, "The largest global gradient norm; 0 turns clipping off.")
    z_loss_multiplier: Amount = key(0.0, "Weight of the squared log-partition in the training loss.")

    def idle_keys(self) -> list[str]:
        """Those that are set, and belong to other optimizers."""
        adam = ("adam_", "mu_", "nu_", "weight_decay")
        read = {"adamw": adam, "muon": (*adam, "muon_"), "adafactor": ("adam_weight", "weight_decay"), "sgd": ()}
        given = [name for name in self.model_dump(exclude_defaults=True) if name.startswith(read["muon"])]
        return [name for name in given if not name.startswith(read[self.opt_type])]

    def schedule_steps(self, steps: int) -> tuple[int, int]:
        """The length of the schedule, and of its warm-up, in a run of `steps`."""
        length = self.learning_rate_schedule_steps if self.learning_rate_schedule_steps > 0 else steps
        return length, int(length * self.warmup_steps_fraction)


class CheckpointConfig(Section):
    enable_checkpointing: bool = key(True, "Save checkpoints.")
    checkpoint_period: Count = key(10_000, "Save after each step whose number is a multiple of this.")
    save_checkpoint_on_start: bool = key(False, "Save after step 0 too.")
    save_checkpoint_on_completion: bool = key(True, "Save after the last step.")
    async_checkpointing: bool = key(True, "Go on training while a checkpoint is written.")
    max_num_checkpoints_to_keep: CountOrAll = key(-1, "Keep this many of the newest; -1 keeps all.")
    checkpoint_keep_period: Seed = key(0, "Never delete a checkpoint whose step is a multiple of this; 0 for none.")
    keep_best_checkpoints: Seed = key(0, "Never delete this many, the best by best_checkpoint_metric.")
    best_checkpoint_metric: Literal["eval_loss", "loss"] = key(
        "eval_loss", "The held-out loss, which is then measured at each save, or the last step's own."
    )
    checkpoint_retry_seconds: Seed = key(3600, "The job fails when its saves have failed for this long.")
    local_checkpoint_directory: str = key("", "A folder on each host, such as /dev/shm, for more frequent checkpoints.")
    local_checkpoint_period: Seed = key(0, "Save there after each step whose number is a multiple of this.")
    load_full_state_path: str = key("", "A maxdeck or MaxText checkpoint to continue: weights, optimizer and step.")

    @property
    def ranks_by_evaluation(self) -> bool:
        return (
            self.enable_checkpointing and self.keep_best_checkpoints > 0 and self.best_checkpoint_metric == "eval_loss"
        )


class ReportingConfig(Section):
    enable_tensorboard: bool = key(True, "Write TensorBoard files into the run folder.")
    enable_wandb: bool = key(False, "Send the metrics and the config to Weights & Biases. Needs the wandb extra.")
    wandb_project_name: str = key("maxdeck", "The Weights & Biases project.")
    wandb_run_name: str = key("", "The run's name in Weights & Biases. Empty: run_name.")
    enable_mlperf_logging: bool = key(False, "Write MLPerf's log lines to logs/mlperf.log in the run folder.")
    profiler: Literal["xplane", ""] = key("", "xplane writes a trace for XProf to profiles/ in the run folder.")
    skip_first_n_steps_for_profiler: Seed = key(1, "Steps between the job's start or resume and the trace.")
    profiler_steps: Count = key(5, "Steps in a trace, also in one that `maxdeck runs profile` asks for.")
    profile_periodically_period: Annotated[Int, Field(ge=-1)] = key(-1, "Steps from one trace to the next; -1 for one.")


class DecodeConfig(Section):
    decode_slots: Annotated[Count, Field(le=4096)] | None = key(
        None, "Requests that are decoded together. Auto: 32, or as many as have room for their caches."
    )
    prefill_chunk_size: Count = key(256, "Tokens of a prompt that are read in one call.")
    enable_prefix_caching: bool | None = key(None, "Requests that begin alike share that work. Auto: true.")
    quantize_kvcache: bool = key(False, "Keep the cache's keys and values in int8.")
    draft_model_path: str = key("", "A small MODEL with the same tokenizer, which guesses the next tokens.")
    num_speculative_tokens: Annotated[Seed, Field(le=15)] | None = key(
        None, "Tokens guessed in each step: by that model, or else by mtp_num_layers. Auto: 3 with that model, else 0."
    )
    denoising_passes: Count | None = key(None, "In block diffusion, the most passes over a block. Auto: one a token.")
    denoising_threshold: Fraction = key(
        0.9, "In block diffusion, every token that is likelier than this settles at once."
    )
    image_path: Names = key((), "For `decode`: images that go with the prompt, with commas between.")
    video_path: Names = key((), "The same for videos.")
    audio_path: Names = key((), "The same for audio.")
    max_prefill_predict_length: Int = key(
        64, "For `decode` and `rl`: the room for the prompt, within max_target_length."
    )
    decode_sampling_strategy: Literal["greedy", "weighted", "nucleus", "topk", "composite"] = key(
        "greedy", "For `decode`: weighted samples from all tokens, and composite applies top-k and then top-p."
    )
    decode_sampling_temperature: Amount = key(1.0, "For `rl`, and for `decode` unless it is greedy.")
    decode_sampling_top_k: Seed = key(0, "For `rl`, and `decode` by topk or composite.")
    decode_sampling_nucleus_p: Annotated[float, Field(ge=-1, le=1)] = key(
        -1.0, "For `rl`, and `decode` by nucleus or composite."
    )


@dataclass(frozen=True)
class Config:
    run: RunConfig
    model: ModelConfig
    compute: ComputeConfig
    custom_remat: CustomRematConfig
    losses: LayerLossConfig
    hardware: HardwareConfig
    parallel: ParallelConfig
    diloco: DilocoConfig
    data: DataConfig
    batch: BatchConfig
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig
    reporting: ReportingConfig
    hosts: HostsConfig
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    rl: RlConfig = field(default_factory=RlConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    video: VideoConfig = field(default_factory=VideoConfig)

    @property
    def is_video(self) -> bool:
        return is_video(self.model.architecture)

    def of_language_model(self, use: str) -> "Config":
        """Itself, unless its model makes videos."""
        if self.is_video:
            raise InputError(f"{use} is for language models, and this one makes videos. See docs/video.md.")
        return self

    @property
    def is_next_token(self) -> bool:
        return not (self.data.use_dpo or self.distill.is_on or self.rl.use_rl)

    @property
    def trains_on_media(self) -> bool:
        return self.model.has_towers and self.data.use_sft

    @property
    def holds_reference(self) -> bool:
        """Whether the model as it began stays on the devices."""
        if self.rl.use_rl:
            return self.rl.grpo_beta > 0
        return self.data.use_dpo and self.dpo.dpo_algo == "dpo" and not self.dpo.precompute_reference

    @property
    def knows_reference(self) -> bool:
        return self.data.use_dpo and self.dpo.dpo_algo == "dpo" and self.dpo.precompute_reference

    def flat(self) -> dict[str, Any]:
        """Every key as plain JSON data, without secrets."""
        sections = (getattr(self, name) for name in SECTIONS)
        return {k: v for section in sections for k, v in section.model_dump(mode="json", exclude=SECRETS).items()}

    def updated(self, **settings: Any) -> "Config":
        """A copy with some flat keys changed, to values that are already valid."""
        by_section: dict[str, dict[str, Any]] = {}
        for name, value in settings.items():
            by_section.setdefault(SECTION_OF[name], {})[name] = value
        return replace(self, **{title: getattr(self, title).model_copy(update=x) for title, x in by_section.items()})

    def reset(self, names: Iterable[str]) -> "Config":
        return self.updated(**{name: FIELDS[name].default for name in names})


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
SECTION_OF = {name: title for title, section in SECTIONS.items() for name in section.model_fields}
FIELDS = {name: SECTIONS[title].model_fields[name] for name, title in SECTION_OF.items()}
ROLLOUT_KEYS = {"max_prefill_predict_length", *(f"decode_sampling_{x}" for x in ("temperature", "top_k", "nucleus_p"))}
ELASTIC_KEYS = {name for name in HostsConfig.model_fields if name.startswith("elastic_")}
SECRETS = {"hf_access_token"}
