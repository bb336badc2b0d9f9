"""Declares the keys that choose kernels, and MaxText's keys for their block sizes."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from maxdeck.engine.config.fields import Count, Section, Tag, key

_CHOICE = (Tag.MEASURED, Tag.INCIDENTAL)
_SIZE = (Tag.TUNED, Tag.INCIDENTAL)


def _one_or_more(factor: float) -> float:
    if factor < 1 and factor != -1:
        raise ValueError("should be at least 1, or -1 for the worst case")
    return factor


def _splash_block(what: str, phase: str) -> Any:
    return key(None, f"Splash's block of {what} in the {phase} kernel. Auto: attention_block.", *_SIZE)


def _tile(axis: str, matmul: str, projections: str) -> Any:
    return key(None, f"Megablox's tile of {axis} for the {matmul} of the {projections}.", *_SIZE)


class KernelConfig(Section):
    """Holds the kernel of each operation other than attention, and the kernels' block sizes."""

    expert_kernel: Literal["megablox", "hopper", "tiles"] | None = key(
        None, "The experts' grouped matmul. Auto: megablox on a TPU, hopper on an H100 or H200, else tiles.", *_CHOICE
    )
    expert_exchange: Literal["ragged", "padded"] | None = key(
        None, "Expert parallelism's all-to-all. Auto: ragged on a TPU, else padded.", *_CHOICE
    )
    ring_attention_kernel: Literal["splash", "xla"] | None = key(
        None, "The kernel of context_parallel_strategy=ring. Auto: splash with attention=splash, else xla.", *_CHOICE
    )
    delta_rule_kernel: Literal["pallas", "chunked", "reference"] | None = key(
        None, "Gated DeltaNet's kernel. Auto: pallas with attention=splash, else chunked.", *_CHOICE
    )
    paged_attention_kernel: Literal["ragged", "triton", "xla", "reference"] | None = key(
        None, "Attention over the KV cache. Auto: ragged on a TPU, triton on a GPU, else xla.", *_CHOICE
    )
    hyper_connection_kernel: Literal["pallas", "xla"] | None = key(
        None, "The kernel of hyper-connections. Auto: pallas with attention=splash, else xla.", *_CHOICE
    )
    check_kernels: bool = key(
        True, "At start-up, compare each kernel with its reference, and replace one that fails.", Tag.INCIDENTAL
    )
    ragged_buffer_factor: Annotated[float, AfterValidator(_one_or_more)] | None = key(
        None,
        "Expert parallelism's buffer, as a multiple of an even load; -1 is the worst case. Rows beyond it take "
        "further rounds, and none is dropped. Auto: 1.25, or 1.15 with expert_kernel=tiles.",
    )
    sa_block_q: Count | None = _splash_block("queries", "forward")
    sa_block_kv: Count | None = _splash_block("keys", "forward")
    sa_block_kv_compute: Count | None = key(
        None, "The keys of sa_block_kv that are multiplied at once. Auto: up to 512.", *_SIZE
    )
    sa_block_q_dkv: Count | None = _splash_block("queries", "dkv")
    sa_block_kv_dkv: Count | None = _splash_block("keys", "dkv")
    sa_block_kv_dkv_compute: Count | None = key(
        None, "The keys of sa_block_kv_dkv that are multiplied at once. Auto: up to 512.", *_SIZE
    )
    sa_block_q_dq: Count | None = _splash_block("queries", "dq")
    sa_block_kv_dq: Count | None = _splash_block("keys", "dq")
    sa_use_fused_bwd_kernel: bool | None = key(
        None,
        "Take splash's three gradients in one kernel. Auto: for up to four blocks of keys, unless there is a window "
        "or a device has several packed rows.",
        *_SIZE,
    )
    wi_tile_fwd_batch_seq: Count | None = _tile("rows", "product", "gate and up projections")
    wi_tile_fwd_embed_dim: Count | None = _tile("embed", "product", "gate and up projections")
    wi_tile_fwd_mlp_dim: Count | None = _tile("mlp", "product", "gate and up projections")
    wi_tile_dlhs_batch_seq: Count | None = _tile("rows", "input gradient", "gate and up projections")
    wi_tile_dlhs_embed_dim: Count | None = _tile("embed", "input gradient", "gate and up projections")
    wi_tile_dlhs_mlp_dim: Count | None = _tile("mlp", "input gradient", "gate and up projections")
    wi_tile_drhs_batch_seq: Count | None = _tile("rows", "weight gradient", "gate and up projections")
    wi_tile_drhs_embed_dim: Count | None = _tile("embed", "weight gradient", "gate and up projections")
    wi_tile_drhs_mlp_dim: Count | None = _tile("mlp", "weight gradient", "gate and up projections")
    wo_tile_fwd_batch_seq: Count | None = _tile("rows", "product", "down projection")
    wo_tile_fwd_embed_dim: Count | None = _tile("embed", "product", "down projection")
    wo_tile_fwd_mlp_dim: Count | None = _tile("mlp", "product", "down projection")
    wo_tile_dlhs_batch_seq: Count | None = _tile("rows", "input gradient", "down projection")
    wo_tile_dlhs_embed_dim: Count | None = _tile("embed", "input gradient", "down projection")
    wo_tile_dlhs_mlp_dim: Count | None = _tile("mlp", "input gradient", "down projection")
    wo_tile_drhs_batch_seq: Count | None = _tile("rows", "weight gradient", "down projection")
    wo_tile_drhs_embed_dim: Count | None = _tile("embed", "weight gradient", "down projection")
    wo_tile_drhs_mlp_dim: Count | None = _tile("mlp", "weight gradient", "down projection")

    def splash_sizes(self) -> dict[str, Any]:
        """Returns the `sa_` keys that are set, by their names in JAX's `BlockSizes`."""
        return {name.removeprefix("sa_"): x for name, x in self if name.startswith("sa_") and x is not None}

    def tile_sizes(self, projection: str) -> dict[tuple[str, str], int]:
        """Returns the tile keys that are set for `wi` or `wo`, by the matmul and the role of the axis."""
        embed, mlp = ("inputs", "outputs") if projection == "wi" else ("outputs", "inputs")
        roles = {"batch_seq": "rows", "embed_dim": embed, "mlp_dim": mlp}
        given = ((name.split("_", 3), size) for name, size in self if name.startswith(f"{projection}_tile_") and size)
        return {(matmul, roles[axis]): size for (_, _, matmul, axis), size in given}
