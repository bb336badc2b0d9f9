"""A job's fast paths on this host's chips, beside the plainest forms on one CPU device in float32."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxdeck.engine import notices
from maxdeck.engine.config.axes import MESH_KEYS
from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.data.batches import Batch
from maxdeck.engine.data.feed import to_devices
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import Request
from maxdeck.engine.infer.score import score
from maxdeck.engine.layers.state import Arrays, array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.tools.bench.kernels import Trial, ragged_context, trials
from maxdeck.engine.tools.bench.timing import Bench
from maxdeck.engine.tools.choices import with_tried_kernels
from maxdeck.engine.tools.decoding import scheduler_for
from maxdeck.engine.tools.job import Job
from maxdeck.engine.tools.use import Loaded, model_for_use
from maxdeck.engine.tools.verify.findings import Finding, distance

# As a share of the expected norm: for one kernel, and for long chains, in which rounding grows or changes routes.
LIMITS = {"float32": (1e-4, 1e-3), "bfloat16": (0.03, 0.2), "8 bits": (0.15, 0.4)}


def check(bench: Bench) -> tuple[Job, list[Finding]]:
    fast = bench.job()
    config, build = fast.config, fast.trainer.model.build
    is_plain_job = config.is_next_token and not (config.lora.enable_lora or config.model.has_towers or config.is_video)
    if not is_plain_job or fast.blueprint.shape.blocks or fast.layout.mesh.shape["diloco"] > 1:
        raise InputError("--check is for next-token training of a text model, without LoRA or DiLoCo. Remove those.")
    fast, plain, rows = _for_packed_rows(fast), _for_packed_rows(_plain_job(bench, fast)), build.layout.ways("batch")
    is_exact = build.dtype == "float32" and (
        build.layout.platform == "cpu" or config.compute.matmul_precision == "highest"
    )
    of_kernel, of_model = LIMITS["8 bits" if build.quantization else "float32" if is_exact else "bfloat16"]
    found, length = [], config.data.max_target_length or 0
    for (ours, _), (theirs, _) in zip(
        *(trials(x.trainer.model, rows, length, is_ragged=True) for x in (fast, plain)), strict=True
    ):
        bench.on_phase(f"checking {ours.name}")
        found += _kernel(ours, theirs, plain, of_kernel)
    bench.on_phase("checking the whole model")
    (loss, gradients), (expected_loss, expected) = _loss_and_gradients(fast), _loss_and_gradients(plain)
    found += [
        Finding("the model's loss", distance(loss, expected_loss), of_kernel / 10),
        _worst("gradient", gradients, expected, of_model),
    ]
    bench.on_phase("checking the optimizer")
    found.append(_worst(f"{config.optimizer.opt_type} update", _update(fast), _update(plain), of_model))
    bench.on_phase("checking decoding")
    return fast, [*found, Finding("decoding", _decoding_error(bench, fast, plain), of_model)]


def _plain_job(bench: Bench, fast: Job) -> Job:
    own = [*MESH_KEYS, *ParallelConfig.model_fields, "mesh", "quantization", "attention_block", "per_device_batch_size"]
    config = fast.config.reset(own).updated(
        hardware="cpu",
        dtype="float32",
        weight_dtype="float32",
        attention="reference",
        scan_layers=False,
        remat_policy="none",
    )
    with notices.unheard():
        return replace(bench, config=config, devices=jax.devices("cpu")[:1]).job()


def _for_packed_rows(job: Job) -> Job:
    """Made-up data has one document in a row, for which attention takes a shorter way."""
    build = with_tried_kernels(replace(job.trainer.model.build, max_segments=8), job.blueprint)
    return replace(job, trainer=replace(job.trainer, model=job.blueprint.build(build)))


def _kernel(ours: Trial, theirs: Trial, plain: Job, limit: float) -> Iterator[Finding]:
    """Both get the same inputs, so the inputs' own rounding does not count."""

    def both_ways(trial: Trial, inputs: Any) -> Any:
        value, pull_back = jax.vjp(trial.function, *inputs)
        if not value.ndim:
            return value, pull_back(jnp.ones_like(value))
        # What a kernel leaves at padding is its own affair.
        is_real = jnp.expand_dims(ragged_context(*value.shape[:2]).segments > 0, range(2, value.ndim))
        slope = jax.random.randint(jax.random.key(1), value.shape, -4, 5) * is_real
        return jnp.where(is_real, value, 0), pull_back(slope.astype(value.dtype))

    same = jax.device_put(jax.tree.map(lambda x: np.asarray(x, np.float32), ours.inputs), plain.layout.replicated)
    value, gradients = jax.jit(partial(both_ways, ours))(ours.inputs)
    expected, slopes = jax.jit(partial(both_ways, theirs))(same)
    yield Finding(ours.name, distance(value, expected), limit)
    errors = map(distance, jax.tree.leaves(gradients), jax.tree.leaves(slopes))
    yield Finding(f"{ours.name}, gradients", float(np.max([*errors])), limit)


def _loss_and_gradients(job: Job) -> tuple[float, dict[str, np.ndarray]]:
    model, objective, config = job.trainer.model, job.trainer.objective, job.config
    specs, ctx = (
        array_specs(model),
        ragged_context(config.batch.global_batch_size or 0, config.data.max_target_length or 0),
    )
    tokens, targets = np.random.RandomState(0).randint(
        model.shape.vocabulary, size=(2, *ctx.segments.shape), dtype=np.int32
    )
    rows = Batch(tokens, targets, *map(np.asarray, (ctx.positions, ctx.segments, 1.0 * (ctx.segments > 0))))

    def loss(weights: Arrays, others: Arrays, batch: Batch) -> jax.Array:
        sums, _ = objective.loss(bind(model, weights | others), {}, batch, jax.random.key(0), jnp.int32(0))
        return jnp.stack([total / objective.weights(batch)[term] for term, total in sums.items()]).sum()

    others = initial_arrays(specs, 0)
    weights = {name: others.pop(name) for name in job.trainer.optimizer.specs}
    value, gradients = jax.jit(jax.value_and_grad(loss))(weights, others, to_devices(rows, job.layout, 1))
    return float(value), canonical_arrays(specs, gradients)


def _update(job: Job) -> dict[str, np.ndarray]:
    """Where the optimizer would move, given the same random gradients."""
    optimizer = replace(
        job.trainer.optimizer, placement=job.config.parallel.model_copy(update={"optimizer_memory_host_offload": False})
    )
    noise = {n: replace(x, mean=0.0, std=1.0, draw=None) for n, x in optimizer.specs.items()}
    slots = {slot: initial_arrays(specs, 0) for slot, specs in optimizer.slot_specs().items()}

    def directions(gradients: Arrays, slots: Any) -> Arrays:
        exact = jax.tree.map(lambda x: x.astype(jnp.float32), slots)
        return optimizer.directions(optimizer.as_moments(gradients), exact, jnp.int32(0))[0]

    return canonical_arrays(optimizer.specs, jax.jit(directions)(initial_arrays(noise, 1), slots))


def _worst(what: str, ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], limit: float) -> Finding:
    """A tensor that is all but zero, as a key's bias is, counts against a tenth of the usual norm."""
    least = 0.1 * float(np.median([np.linalg.norm(x) for x in theirs.values()]))
    errors = [distance(ours[name], x, least) for name, x in theirs.items()]
    worst = int(np.argmax(errors))  # Which picks a NaN.
    return Finding(f"the worst {what}, of {[*theirs][worst]}", errors[worst], limit)


def _decoding_error(bench: Bench, fast: Job, plain: Job) -> float:
    """Of the log-probabilities, about those of an even guess, of requests that share slots and a cache."""
    config, reference = (
        bench.config.reset([*MESH_KEYS, "quantization"]).updated(dtype=fast.config.compute.dtype),
        plain.trainer.model,
    )
    model, length = (
        model_for_use(config, fast.blueprint, bench.devices),
        min(128, fast.config.data.max_target_length or 0),
    )
    scheduler = scheduler_for(config, [Loaded(model, initial_arrays(array_specs(model), 0), [])], None, 2, length)
    ids = np.random.RandomState(0).randint(reference.shape.vocabulary, size=(3, length)).tolist()
    prompts = [row[: max(1, length * share // 8)] for row, share in zip(ids, (1, 6, 3), strict=True)]
    replies = list(scheduler.run(Request(prompt, max(1, length // 8)) for prompt in prompts))
    whole = score(reference, initial_arrays(array_specs(reference), 0), [[*x.request.prompt, *x.ids] for x in replies])
    expected = [value for row, reply in zip(whole, replies, strict=True) for value in row[-len(reply.ids) :]]
    even = np.log(reference.shape.vocabulary)
    return distance(even + np.array([x.logprob for reply in replies for x in reply.tokens]), even + np.array(expected))
