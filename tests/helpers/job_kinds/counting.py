"""A whole job kind in one file: it learns to count in strides, with its own keys, source and objective."""

from maxdeck.engine.config.fields import Count, Section, Tag, key
from maxdeck.engine.jobs.kinds.pretrain import Pretrain


class CountingConfig(Section):
    defines_result = True

    use_counting: bool = key(False, "Train on generated sequences of numbers.", Tag.DATA_ORDER)
    counting_stride: Count = key(1, "The difference between neighbouring numbers.", Tag.DATA_ORDER)
    counting_loss_scale: float = key(1.0, "The loss is multiplied by this.")


class CountingSource:
    waits_for = "data_seconds"

    def __init__(self, job):
        self.job = job
        self.batches = 0

    def next(self, state):
        import numpy as np

        from maxdeck.engine.data.loader.batches import Batch
        from maxdeck.engine.data.loader.prefetch import to_devices

        config = self.job.config
        shape = (config.batch.global_batch_size, config.data.max_target_length)
        stride = config.section(CountingConfig).counting_stride
        positions = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        starts = np.random.default_rng(self.batches).integers(0, 32, (shape[0], 1), np.int32)
        tokens = (starts + stride * positions) % 32
        ones = np.ones(shape, np.int32)
        self.batches += 1
        batch = Batch(tokens, (tokens + stride) % 32, positions, ones, ones.astype(np.float32))
        return to_devices(batch, self.job.layout, self.job.trainer.microbatches)

    def is_ready(self):
        return True

    def position(self):
        return {"batches": self.batches}

    def restore(self, position):
        self.batches = position["batches"]

    def close(self):
        pass


class ScaledCrossEntropy:
    def __init__(self, scale):
        self.scale = scale

    def weights(self, batch):
        return {"scaled": batch.weights.sum()}

    def loss(self, model, frozen, batch, key, step):
        from maxdeck.objectives import Context, Stats

        hidden, _, reports = model(Context(batch.tokens, batch.positions, batch.segments, key))
        entropy = -(model.head.token_logprobs(hidden, batch.targets) * batch.weights).sum()
        return {"scaled": self.scale * entropy}, Stats(batch.weights.sum(), {"unscaled": entropy}, reports)


class Counting(Pretrain):
    name = "counting"
    title = "Counting"
    switch = "use_counting"
    section = CountingConfig

    @property
    def is_selected(self):
        return self.config.section(CountingConfig).use_counting

    def problems(self):
        if self.config.section(CountingConfig).counting_stride % 32 == 0:
            yield "counting_stride must not be a multiple of 32."

    def make_objective(self, model, tokenizer_size):
        return ScaledCrossEntropy(self.config.section(CountingConfig).counting_loss_scale)

    def open_source(self, job):
        return CountingSource(job)


KIND = Counting
