"""Logs text from the model that is being trained: answers to eval_prompts, and the sample at the end of a run."""

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import turn_ends
from maxdeck.engine.infer.generate import Generator, check_length
from maxdeck.engine.infer.prompts import chat_prompt
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.step import TrainState


class EvaluationSamples:
    """Answers eval_prompts greedily. They are a user's turns, unless the job trains on plain text."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._generator = Generator(job.trainer.model, {})
        self._prompts = {text: self._ids(text) for text in job.config.run.eval_prompts}

    def _ids(self, text: str) -> list[int]:
        job = self._job
        tokenizer = job.tokenizer
        if tokenizer is None or not text.strip():
            raise InputError("eval_prompts needs a tokenizer, and text in each prompt. Add those, or remove it.")
        if job.kind.reads_plain_text or not tokenizer.has_chat_template:
            ids = tokenizer.encode(text, as_prompt=True)
        else:
            ids, _ = chat_prompt(tokenizer, [{"role": "user", "content": text}])
        check_length(job.trainer.model, len(ids) + job.config.run.eval_sample_tokens - 1)
        return ids

    def log(self, log: EventLog, state: TrainState, done: int) -> None:
        """Logs the answers of the model as it is after `done` steps."""
        job = self._job
        if not (self._prompts and job.tokenizer):
            return
        self._generator.use_weights(state.weights | state.buffers)
        stop_ids = turn_ends(job.stop_ids, job.tokenizer)
        count = job.config.run.eval_sample_tokens
        outputs = self._generator.generate([*self._prompts.values()], count, Sampling(), stop_ids)
        separator = "" if job.kind.reads_plain_text else "\n"
        for prompt, output in zip(self._prompts, outputs, strict=True):
            text = job.tokenizer.decode(output)
            log.emit("sample", name="evaluation", step=done, prompt=prompt + separator, text=text)


def log_final_sample(job: Job, state: TrainState, log: EventLog) -> None:
    """Logs a continuation of `prompt` by the trained model."""
    prompt = job.config.run.prompt
    ids = job.tokenizer.encode(prompt, as_prompt=True) if job.tokenizer else []
    if job.tokenizer is None or not ids:
        notice("final_sample_tokens has no effect without a tokenizer and a prompt.")
        return
    log.emit("state", state="sampling")
    positions_left = (job.model_spec.shape.learned_positions or 2**31) - len(ids)
    generator = Generator(job.trainer.model, state.weights | state.buffers)
    count = min(job.config.run.final_sample_tokens, positions_left)
    sampling = Sampling(temperature=0.7, top_p=0.9)
    (output,) = generator.generate([ids], count, sampling, job.stop_ids)
    log.emit("sample", step=int(state.step), prompt=prompt, text=job.tokenizer.decode(output))
