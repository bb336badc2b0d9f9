"""Declares the keys of the devices and hosts, and of how a job is sharded across them."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from maxdeck.engine.config import values
from maxdeck.engine.config.fields import (
    Amount,
    BelowOne,
    Count,
    CountOrAll,
    Fraction,
    Int,
    Names,
    Section,
    Tag,
    Whole,
    key,
)

_DUMP = (Tag.TRAINING_ONLY, Tag.INCIDENTAL)


def _dump_flags(text: str) -> str:
    if not all(flag.startswith("--xla_") for flag in text.split()):
        raise ValueError("it should be XLA's flags with spaces between them, each starting with --xla_")
    return text


class HardwareConfig(Section):
    """Holds the platform and the sizes of the mesh's axes."""

    hardware: Literal["tpu", "gpu", "cpu"] | None = key(
        None, "Where to run. Auto: this host's accelerator if it has one, else the CPU."
    )
    simulate_devices: Annotated[Int, Field(ge=0, le=512)] = key(0, "Run on this many simulated CPU devices.")
    mesh: Literal["auto", ""] = key(
        "",
        "auto lets the planner of `maxdeck mesh` choose the mesh and the other keys that are not given.",
        Tag.TRAINING_ONLY,
    )
    ici_data_parallelism: CountOrAll = key(
        1, "Data parallelism: replicas that each hold all the weights. -1 fills the devices."
    )
    ici_fsdp_parallelism: CountOrAll | None = key(
        None,
        "FSDP: shards the batch, the weights and the optimizer state. Auto: -1, which fills the devices, unless "
        "another axis is -1.",
    )
    ici_tensor_parallelism: CountOrAll = key(
        1, "Tensor parallelism: shards the heads, the MLP and the vocabulary. -1 fills the devices."
    )
    ici_tensor_sequence_parallelism: CountOrAll = key(
        1, "Tensor parallelism that also shards the sequence between the matmuls."
    )
    ici_expert_parallelism: CountOrAll = key(
        1, "Expert parallelism: shards the experts. For other layers it acts as FSDP."
    )
    ici_context_parallelism: CountOrAll = key(
        1, "Context parallelism: shards the sequence. See context_parallel_strategy."
    )
    ici_sequence_parallelism: CountOrAll = key(
        1, "Ulysses: shards the sequence, and within attention the heads instead."
    )
    ici_pipeline_parallelism: CountOrAll = key(1, "Pipeline stages, each with a part of the layers.")
    ici_diloco_parallelism: CountOrAll = key(1, "DiLoCo replicas, which synchronize every diloco_sync_period steps.")
    dcn_data_parallelism: CountOrAll | None = key(None, "Data parallelism across slices. Auto: -1, unless another is.")
    dcn_fsdp_parallelism: CountOrAll = key(1, "FSDP across slices.")
    dcn_tensor_parallelism: CountOrAll = key(1, "Tensor parallelism across slices.")
    dcn_tensor_sequence_parallelism: CountOrAll = key(1, "Tensor and sequence parallelism across slices.")
    dcn_expert_parallelism: CountOrAll = key(1, "Expert parallelism across slices.")
    dcn_context_parallelism: CountOrAll = key(1, "Context parallelism across slices.")
    dcn_sequence_parallelism: CountOrAll = key(1, "Ulysses across slices.")
    dcn_pipeline_parallelism: CountOrAll = key(1, "A pipeline across slices.")
    dcn_diloco_parallelism: CountOrAll = key(1, "DiLoCo across slices.")
    compile_topology: str = key(
        "", "The hardware that `compile` and `mesh` work for without --hardware, as v6e-256.", Tag.TRAINING_ONLY
    )
    compile_topology_num_slices: CountOrAll = key(-1, "Slices of that hardware; -1 is one.", Tag.TRAINING_ONLY)
    jax_cache_dir: str = key(
        "",
        "The folder or bucket path of JAX's compilation cache. Empty: ~/.cache/maxdeck/jax, or on several hosts "
        ".jax_cache beside the run.",
        Tag.INCIDENTAL,
    )
    dump_hlo: bool = key(False, "Make XLA dump the step's HLO, before and after it optimizes it.", *_DUMP)
    dump_hlo_local_dir: str = key("", "The folder of that dump. Empty: profiles/xla_dump in the run folder.", *_DUMP)
    dump_hlo_module_name: str = key(
        "jit_train_step", "A regular expression for the programs to dump; .* is all of them.", *_DUMP
    )
    dump_hlo_xla_flags: Annotated[str, AfterValidator(_dump_flags)] = key(
        "", "More flags for the dump, such as --xla_dump_hlo_pass_re=spmd.", *_DUMP
    )
    dump_hlo_upload_all: bool = key(False, "Dump on every host, and not only on the first.", *_DUMP)
    default_xla_flags: bool = key(
        True, "Add the chip's default flags to your own XLA_FLAGS or LIBTPU_INIT_ARGS.", Tag.INCIDENTAL
    )


class HostsConfig(Section):
    """Holds the keys by which several hosts connect, and those of elastic training."""

    coordinator_address: Annotated[str, BeforeValidator(values.host_and_port)] = key(
        "", "HOST:PORT of process 0, to join several hosts by hand. TPU pods and Slurm are found without it."
    )
    num_processes: Annotated[Count, Field(le=2**14)] | None = key(
        None, "The number of processes that connect to coordinator_address."
    )
    process_id: Whole | None = key(None, "This process's index among them, from 0.")
    skip_jax_distributed_system: bool = key(False, "Run on this host alone, even on a pod or under srun.")
    decode_on_all_hosts: bool = key(
        False, "On a pod or under srun, spread the model of generate, decode, score, eval or serve over all the hosts."
    )
    jax_distributed_initialization_timeout: Annotated[Count, Field(le=86400)] = key(
        300, "Seconds to wait for every host to start."
    )
    jax_distributed_heartbeat_timeout: Annotated[Count, Field(le=86400)] = key(
        40, "Seconds of silence after which a host counts as dead, and the job ends."
    )
    elastic_enabled: bool = key(
        False, "Continue without a host or slice that is lost, and take it back when it returns."
    )
    elastic_min_slice_count: CountOrAll = key(1, "The fewest slices to train on; off a TPU, hosts. -1 waits for all.")
    elastic_timeout_seconds: Count = key(3600, "How long an elastic job waits while it has too few slices.")
    elastic_max_retries: Whole = key(
        10, "How many times an elastic job restarts after a failure without saving a new checkpoint."
    )


class ParallelConfig(Section):
    """Holds the options of each kind of parallelism, and the sharding rules."""

    shard_optimizer_over_data: bool = key(
        False, "ZeRO-1: the data axis shards the optimizer's state and gradients.", Tag.TRAINING_ONLY
    )
    optimizer_memory_host_offload: bool = key(
        False, "Keep the optimizer's state in the host's memory.", Tag.TRAINING_ONLY
    )
    gather_weights_ahead: bool | None = key(
        None,
        "On a TPU, prefetch the next layer's all-gather of weights. Auto: if they take under a tenth of its memory.",
        Tag.TRAINING_ONLY,
    )
    context_parallel_strategy: Literal["all_gather", "ring", "ulysses"] | None = key(
        None,
        "How attention gets the keys of the other shards. Auto: ulysses on GPUs, since only that can use cuDNN; else "
        "all_gather.",
        Tag.INCIDENTAL,
    )
    context_parallel_load_balance: bool = key(True, "Give each shard an early and a late part of the queries.")
    num_pipeline_microbatches: CountOrAll = key(
        -1, "A multiple of the stages; -1 is one for each stage. More microbatches shrink the pipeline bubble."
    )
    num_pipeline_repeats: CountOrAll = key(
        -1,
        "How many times a microbatch passes through the stages (a circular pipeline). -1: from "
        "num_layers_per_pipeline_stage.",
    )
    num_layers_per_pipeline_stage: Count | None = key(
        None, "Layers that a stage runs in one repeat. Auto: all of its layers, in one repeat."
    )
    pipeline_parallel_layers: CountOrAll = key(-1, "Layers in the pipeline; -1 takes the longest run that repeats.")
    custom_mesh_and_rule: str = key("", "A named set of sharding rules, such as ep-as-cp.")
    logical_axis_rules: Annotated[tuple[tuple[str, Names], ...], BeforeValidator(values.rules)] = key(
        (), "Sharding rules of your own: {vocab: [], embed: [fsdp, tensor]}. MaxText's own list has no effect."
    )
    sharding_tolerance: Fraction = key(
        0.02, "The share of the weights that may stay unsharded without a notice.", Tag.TRAINING_ONLY
    )


class DilocoConfig(Section):
    """Holds the keys of DiLoCo and Streaming DiLoCo."""

    defines_result = True

    enable_diloco: bool | None = key(
        None, "False makes the diloco axis plain data parallelism. Auto: if it is over 1.", Tag.NOT_IN_RUN_NAME
    )
    diloco_sync_period: Count = key(36, "Inner steps between two outer steps.")
    diloco_outer_lr: Amount = key(0.3, "The outer optimizer's learning rate.")
    diloco_outer_momentum: BelowOne = key(0.9, "The outer optimizer's Nesterov momentum.")
    enable_streaming_diloco: bool = key(False, "Streaming DiLoCo: fragments of the model synchronize in turn.")
    num_diloco_fragments: Annotated[Int, Field(ge=2)] | None = key(
        None, "The number of fragments, of which one holds the weights outside the layers. Auto: 4."
    )
    use_sequential_layers: bool = key(
        False, "Make each fragment of neighbouring layers, rather than of every nth layer."
    )
    num_communication_overlapping_steps: Whole = key(
        0, "Steps from a fragment's outer step until the replicas merge the result."
    )
    communication_overlapping_alpha: Fraction = key(
        0.0, "The share of its own weights that a replica keeps in that merge."
    )

    @property
    def fragments(self) -> int:
        """Returns the number of fragments that synchronize in turn, which is 1 without streaming."""
        return (self.num_diloco_fragments or 4) if self.enable_streaming_diloco else 1

    @property
    def overlap(self) -> tuple[int, float]:
        """Returns the steps by which a fragment's merge is delayed, and the share that a replica then keeps."""
        given = self.num_communication_overlapping_steps, self.communication_overlapping_alpha
        return given if self.enable_streaming_diloco else (0, 0.0)
