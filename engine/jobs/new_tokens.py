"""Makes room for new_tokens in a job's model, and makes sure that their embeddings are trained."""

from collections.abc import Sequence

from maxdeck.engine.config.architecture import with_shape_keys
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.head import TOKEN_TABLES, Embedding
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.trainable import is_trained


def with_grown_vocabulary(
    config: BatchedConfig, model_spec: ModelSpec, tokenizer: Tokenizer | None
) -> tuple[BatchedConfig, ModelSpec]:
    """Grows the vocabulary to the tokenizer's size, as PEFT expects, unless spare rows hold the new tokens."""
    if not config.data.new_tokens or tokenizer is None or tokenizer.size <= model_spec.shape.vocabulary:
        return config, model_spec
    architecture = with_shape_keys(config.model.architecture, {"vocab_size": tokenizer.size})
    grown = read_model_spec(architecture, config.model.model_file)
    if grown.shape.layer_inputs or grown.shape.layers != model_spec.shape.layers:
        raise InputError(
            f"new_tokens needs {tokenizer.size:,} ids, and this model's layers have tables for "
            f"{model_spec.shape.vocabulary:,}, which cannot grow. Name tokens that its tokenizer has in reserve."
        )
    notice(f"The vocabulary grows from {model_spec.shape.vocabulary:,} to {tokenizer.size:,} tokens.")
    return config.updated(architecture=architecture, vocab_size=tokenizer.size), grown


def _token_ids(config: Config, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    if not config.data.new_tokens:
        return ()
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError("new_tokens needs a tokenizer to add them to. Set tokenizer_path.")
    return tuple(sorted({*tokenizer.inner.convert_tokens_to_ids([*config.data.new_tokens])}))


def adapted_token_ids(model: Decoder) -> tuple[int, ...]:
    """Returns the ids of the tokens whose embeddings the model's adapter changes."""
    modules = (getattr(model, name.removesuffix(".table"), None) for name in TOKEN_TABLES)
    tables = (module for module in modules if isinstance(module, Embedding))  # A video model has none.
    return next((table.adapted for table in tables if table.table_changes is not None), ())


def rows_to_adapt(config: Config, tokenizer: Tokenizer | None, untrained: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """Returns the ids of the new tokens and of the `untrained` ones, for each table that is otherwise frozen."""
    mask = config.optimizer.trainable_parameters_mask
    is_lora = config.lora.enable_lora
    if not (ids := tuple(sorted({*_token_ids(config, tokenizer), *untrained}))):
        return {}
    frozen = [name for name in TOKEN_TABLES if not (is_trained(mask, name) if mask else not is_lora)]
    if not is_lora and TOKEN_TABLES[0] in frozen:
        raise InputError("trainable_parameters_mask freezes the rows of new_tokens. Add embed to it.")
    return dict.fromkeys(frozen if is_lora else (), ids)
