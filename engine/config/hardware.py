"""The settings of the devices and hosts, and of how a job is divided among them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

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


class HardwareConfig(Section):
    hardware: Literal["tpu", "gpu", "cpu"] | None = key(
        None, "Where to run. Auto: this host's accelerator if it has one, else the CPU."
    )
    simulate_devices: Annotated[Int, Field(ge=0, le=512)] = key(0, "Run on this many simulated CPU devices.")
    mesh: Literal["auto", ""] = key(
        "", "auto takes the best of `maxdeck mesh` for the keys that are left open.", Tag.TRAINING_ONLY
    )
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
    compile_topology: str = key(
        "", "The hardware that `compile` and `mesh` work for without --hardware, as v6e-256.", Tag.TRAINING_ONLY
    )
    compile_topology_num_slices: CountOrAll = key(-1, "Slices of that hardware; -1 is one.", Tag.TRAINING_ONLY)
    jax_cache_dir: str = key("", "Where compiled programs are kept. Empty: ~/.cache/maxdeck/jax.", Tag.INCIDENTAL)


class HostsConfig(Section):
    coordinator_address: Annotated[str, BeforeValidator(values.host_and_port)] = key(
        "", "HOST:PORT of process 0, to join several hosts by hand. TPU pods and Slurm are found without it."
    )
    num_processes: Annotated[Count, Field(le=2**14)] | None = key(None, "The processes that join at that address.")
    process_id: Whole | None = key(None, "This one's number among them, from 0.")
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
    elastic_max_retries: Whole = key(10, "How often it starts again after a failure, without a new checkpoint between.")


class ParallelConfig(Section):
    shard_optimizer_over_data: bool = key(
        False, "ZeRO-1: the data axis shards the optimizer's state and gradients.", Tag.TRAINING_ONLY
    )
    optimizer_memory_host_offload: bool = key(
        False, "Keep the optimizer's state in the host's memory.", Tag.TRAINING_ONLY
    )
    gather_weights_ahead: bool | None = key(
        None,
        "On a TPU, gather the next layers' weights early. Auto: if they take under a tenth of its memory.",
        Tag.TRAINING_ONLY,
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
    sharding_tolerance: Fraction = key(
        0.02, "The share of the weights that may stay whole by accident, unreported.", Tag.TRAINING_ONLY
    )


class DilocoConfig(Section):
    defines_result = True

    enable_diloco: bool | None = key(
        None, "False makes the diloco axis plain data parallelism. Auto: if it is over 1.", Tag.NOT_IN_RUN_NAME
    )
    diloco_sync_period: Count = key(36, "Steps from one meeting of the replicas to the next.")
    diloco_outer_lr: Amount = key(0.3, "The outer optimizer's learning rate.")
    diloco_outer_momentum: BelowOne = key(0.9, "The outer optimizer's Nesterov momentum.")
    enable_streaming_diloco: bool = key(False, "Fragments of the model take turns to meet.")
    num_diloco_fragments: Annotated[Int, Field(ge=2)] | None = key(None, "One is all that is in no layer. Auto: 4.")
    use_sequential_layers: bool = key(False, "A fragment is neighbouring layers, rather than every nth.")
    num_communication_overlapping_steps: Whole = key(0, "Steps until the replicas take up a fragment that has met.")
    communication_overlapping_alpha: Fraction = key(0.0, "The share of its own fragment that a replica keeps then.")

    @property
    def fragments(self) -> int:
        return (self.num_diloco_fragments or 4) if self.enable_streaming_diloco else 1

    @property
    def overlap(self) -> tuple[int, float]:
        given = self.num_communication_overlapping_steps, self.communication_overlapping_alpha
        return given if self.enable_streaming_diloco else (0, 0.0)
