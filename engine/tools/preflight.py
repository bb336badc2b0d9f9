"""A training job's config, with every problem that can be found before JAX starts."""

from collections.abc import Callable, Iterator, Sequence

from maxdeck.engine.config import checks
from maxdeck.engine.config.load import load_job, stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.paths import find_files
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel.devices import choose_platform
from maxdeck.engine.storage.files import local_path


def load_training_config(arguments: Sequence[str], *, needs_devices: bool = True) -> Config:
    def problems(config: Config) -> Iterator[str]:
        yield from checks.training_problems(config)
        for attempt in _attempts(config, needs_devices):
            try:
                attempt()
            except InputError as error:
                yield from error.problems

    return load_job(arguments, problems)


def _attempts(config: Config, needs_devices: bool) -> Iterator[Callable[[], object]]:
    data = config.data
    yield lambda: local_path(config.run.base_output_directory)
    if needs_devices:
        yield lambda: choose_platform(config.hardware, quiet=True)
    if data.dataset_path and data.dataset_type != "synthetic":
        yield lambda: find_files(data.dataset_path, quiet=True)
    if data.eval_dataset_path:
        yield lambda: find_files(data.eval_dataset_path, "eval_dataset_path", quiet=True)
    if data.tokenizer_path not in ("", "bytes"):
        yield lambda: stored_model(config, data.tokenizer_path, "tokenizer_path")
    if config.model.load_parameters_path:
        yield lambda: stored_model(config, config.model.load_parameters_path, "load_parameters_path")
    if config.checkpoint.load_full_state_path:
        yield lambda: stored_model(config, config.checkpoint.load_full_state_path, "load_full_state_path")
