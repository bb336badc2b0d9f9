"""The grouped matmuls against their reference, and the TPU's tiles against each chip's roofline."""

import itertools
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, use_abstract_mesh

from maxdeck.engine.aot.targets import absent_device, simulated_layout
from maxdeck.engine.config.schema import Config
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.kernel_registry import grouped_kernel
from maxdeck.engine.parallel.xla_flags import flag_variables
from maxdeck.engine.plan.hardware import find_slice
from maxdeck.kernels.grouped_matmul import TiledMatmul, grouped_product, permute_rows, reference_matmul
from maxdeck.kernels.grouped_matmul_gpu import HopperMatmul
from maxdeck.kernels.grouped_matmul_tpu import Megablox
from support import assert_agree, assert_close, normal

pytestmark = pytest.mark.short


def assert_agrees(kernel, rows, groups, sizes, dtype=jnp.float32, tolerance=1e-5):
    """One group is empty, and some rows belong to none."""
    ids = jnp.int32(np.random.default_rng(0).choice([0, 1, 1, 1, *range(3, groups + 1)], rows))

    def plain(*inputs):
        return reference_matmul(*map(jnp.float32, inputs), ids).astype(dtype)

    inputs = normal(0, (rows, sizes[0]), (groups, *sizes), dtype=dtype)
    assert_agree(partial(grouped_product, kernel, groups=ids), plain, inputs, tolerance)


@pytest.mark.parametrize(("rows", "groups"), [(300, 5), (3, 8)])
def test_tiles(rows, groups):
    assert_agrees(TiledMatmul(), rows, groups, (24, 40))


@pytest.mark.parametrize(("sizes", "side"), [((24, 40), None), ((300, 200), 128)])
def test_megablox(sizes, side):
    given = {(matmul, axis): side for matmul in ("fwd", "dlhs", "drhs") for axis in ("inputs", "outputs") if side}
    assert_agrees(Megablox(given=given, interpret=True), 300, 5, sizes)


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.02), ("fp8", 0.08)])
def test_megablox_in_8_bits(quantization, tolerance):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=absent_device(find_slice("v6e-8").chip).abstract)):
        assert_agrees(Megablox(quantization=quantization, interpret=True), 300, 5, (256, 128), tolerance=tolerance)


@pytest.mark.newest
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the older GPU interpreter has no matrix instructions")
@pytest.mark.parametrize(("rows", "sizes"), [(400, (130, 100)), (9, (24, 256))])
def test_the_hopper_kernel_in_the_gpu_interpreter(rows, sizes):
    """It finds races, reads out of bounds and reads of unwritten memory. Each of two cores takes several tiles."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    def without_races(result):
        jax.block_until_ready(result)
        assert not gpu_callbacks.get_races().races_found
        return np.asarray(result, np.float32)

    ids = jnp.int32(np.random.default_rng(0).choice([0, 1, 1, 1, 3, 4], rows))
    kernel, plain = HopperMatmul(cores=2), TiledMatmul()
    plan = kernel.plan(ids, 4, rows)
    x, cotangent, kernels = normal(0, (rows, sizes[0]), (rows, sizes[1]), (4, *sizes), dtype=jnp.bfloat16)
    x, cotangent = (permute_rows(each, plan.sources, plan.destinations) for each in (x, cotangent))
    y, pull_back = jax.vjp(lambda *inputs: plain.multiply(*inputs, plan), jnp.float32(x), jnp.float32(kernels))
    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)):
        found = [
            without_races(kernel.product(x, kernels, plan.sizes)),
            without_races(kernel.product(cotangent, kernels, plan.sizes, is_backward=True)),
            without_races(kernel.weight_gradient(x, cotangent, plan.sizes)),
        ]
    for ours, theirs in zip(found, (y, *pull_back(jnp.float32(cotangent))), strict=True):
        assert_close(ours, theirs, 4e-3)


@pytest.mark.gpu
@pytest.mark.skipif(getattr(jax.devices()[0], "compute_capability", "") != "9.0", reason="needs an H100 or H200")
@pytest.mark.parametrize(
    ("rows", "groups", "sizes"), [(9, 8, (24, 40)), (3000, 5, (500, 384)), (20000, 64, (512, 768))]
)
def test_the_hopper_kernel(rows, groups, sizes):
    assert_agrees(HopperMatmul(jax.devices()[0].core_count), rows, groups, sizes, jnp.bfloat16, 4e-3)


def pallas_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from pallas_calls(inner)


def blocks_of_each_call(hardware, sizes, inputs, outputs, **keys):
    """Returns the blocks of the operands and the result, in the product and in its two gradients."""
    config = Config.from_flat(keys)
    build = Build(
        simulated_layout(config, find_slice(hardware)), "bfloat16", attention="splash", kernels=config.kernels
    )
    groups = np.repeat(np.arange(len(sizes)), sizes)
    product = partial(grouped_product, grouped_kernel(build, "wo"), groups=jnp.int32(groups))
    shapes = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((len(groups), inputs), (len(sizes), inputs, outputs))]
    program = jax.make_jaxpr(jax.value_and_grad(lambda *x: product(*x).sum(), (0, 1)))(*shapes)
    mappings = (call.params["grid_mapping"].block_mappings for call in pallas_calls(program.jaxpr))
    return [[mapping.block_aval.shape[-2:] for mapping in each] for each in mappings]


def share_of_peak(chip, sizes, inputs, outputs, tile, is_weight_gradient):
    """Walks Megablox's grid. As in Pallas's pipeline, a block is copied only when the next step needs another."""
    tile_rows, tile_inputs, tile_outputs = tile
    ends = np.cumsum(sizes)
    visits = [(g, m) for g, end in enumerate(ends) for m in range((end - sizes[g]) // tile_rows, -(-end // tile_rows))]
    ks, ns = range(-(-inputs // tile_inputs)), range(-(-outputs // tile_outputs))
    if is_weight_gradient:
        steps = [((m, k), (g, k, n), (m, n)) for n in ns for k in ks for g, m in visits]
    else:
        steps = [((m, k), (g, k, n), (m, n)) for n in ns for g, m in visits for k in ks]
    copies = np.sum([[a != b for a, b in zip(x, y, strict=True)] for x, y in itertools.pairwise(steps)], 0) + 1
    moved = 2 * copies @ [tile_rows * tile_inputs, tile_inputs * tile_outputs, tile_rows * tile_outputs]
    flops = max(2 * len(steps) * np.prod(tile), moved * chip.tflops * 1e3 / chip.bandwidth)
    return 2 * sum(sizes) * inputs * outputs / flops


MODELS = {"qwen3-30b-a3b": (128, 8, 2048, 768), "mixtral": (8, 2, 4096, 14336), "deepseek-v3": (256, 8, 7168, 2048)}


@pytest.mark.parametrize("hardware", ["v5e-8", "v5p-8", "v6e-8"])
@pytest.mark.parametrize(("model", "ways"), [*((model, 8) for model in MODELS), ("qwen3-30b-a3b", 1), ("mixtral", 1)])
def test_default_tiles_allow_80_percent_of_the_peak(hardware, model, ways, monkeypatch):
    """Each device has 2 x 4096 tokens. Where reading each array once is already too slow, the bound is 80% of that.

    Without expert parallelism, DeepSeek's groups of 256 rows do not permit 80%: each also computes a shared tile.
    """
    chip, (experts, chosen, width, hidden) = find_slice(hardware).chip, MODELS[model]
    for name, flags in flag_variables(Config.from_flat({}).hardware, "tpu", chip.name, 8).items():
        monkeypatch.setenv(name, flags)
    sizes = np.random.default_rng(0).multinomial(8192 * chosen, [ways / experts] * (experts // ways))
    bound = 0.8 * min(1, chip.bandwidth / chip.tflops / 1e3 / (1 / width + 1 / hidden + 1 / sizes.mean()))
    for inputs, outputs in ((width, hidden), (hidden, width)):
        (x, _, y), (dy, _, dx), (x_again, dy_again, _) = blocks_of_each_call(hardware, sizes, inputs, outputs)
        assert share_of_peak(chip, sizes, inputs, outputs, (*x, y[1]), False) >= bound
        assert share_of_peak(chip, sizes, outputs, inputs, (*dy, dx[1]), False) >= bound
        assert share_of_peak(chip, sizes, inputs, outputs, (*x_again, dy_again[1]), True) >= bound


def test_maxtexts_tile_keys_reach_their_matmuls():
    keys = {"wo_tile_fwd_batch_seq": 128, "wo_tile_fwd_mlp_dim": 256, "wo_tile_fwd_embed_dim": 384}
    keys |= {"wo_tile_dlhs_batch_seq": 256, "wo_tile_dlhs_mlp_dim": 384, "wo_tile_dlhs_embed_dim": 512}
    keys |= {"wo_tile_drhs_batch_seq": 512, "wo_tile_drhs_mlp_dim": 640, "wo_tile_drhs_embed_dim": 8192}
    blocks = blocks_of_each_call("v6e-8", [4096] * 2, 768, 2048, wi_tile_fwd_mlp_dim=128, **keys)
    assert [each[::2] for each in blocks[:2]] == [[(128, 256), (128, 384)], [(256, 512), (256, 384)]]
    assert blocks[2] == [(512, 640), (512, 2048), (640, 2048)]
