"""Holds the models that a server offers, a base and its LoRA adapters, and turns bodies into requests for them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.data.tokenizers.chat_templates import load_chat_tokenizer
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, have_same_tokens
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.infer.adapter_bank import with_base
from maxdeck.engine.infer.chat.chat_format import ChatFormat
from maxdeck.engine.infer.chat.grammars import GrammarCompiler
from maxdeck.engine.infer.decoding import Decoding, turn_ends
from maxdeck.engine.serve.chat_bodies import ChatCompletion
from maxdeck.engine.serve.request_bodies import ApiError, Completion, PreparedRequest, ServedModel

BODIES: dict[str, type[Completion | ChatCompletion]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
}


class Post(NamedTuple):
    """Holds an HTTP request for a completion, as it arrived and as the decoder takes it."""

    path: str
    content: bytes
    body: Completion | ChatCompletion
    prepared: PreparedRequest


class ServedModels:
    """Maps names to models. `adapters` are those of the decoder's bank, in its order."""

    def __init__(self, config: Config, decoding: Decoding, name: str, adapters: Mapping[str, StoredModel]) -> None:
        scheduler = self._scheduler = decoding.scheduler
        tokenizer = scheduler.tokenizer
        assert tokenizer is not None
        grammars = GrammarCompiler(tokenizer)
        context = scheduler.slots.length

        def served(own_tokenizer: Tokenizer, stop_ids: Collection[int], number: int) -> ServedModel:
            chat = ChatFormat(MediaReader.of(config, own_tokenizer, context), turn_ends([*stop_ids], own_tokenizer))
            return ServedModel(chat, grammars, stop_ids, context, number)

        self.base_name = name
        self.by_name = {name: served(tokenizer, decoding.stop_ids, 0)}
        for number, (adapter_name, found) in enumerate(adapters.items(), 1):
            # An adapter may have been trained with its own chat template and stop tokens.
            adapter = with_base(found, stored_model(config, config.model.load_parameters_path))
            own_tokenizer = load_chat_tokenizer(config, adapter) or tokenizer
            if not have_same_tokens(own_tokenizer, tokenizer):
                raise InputError(f"The adapter {adapter.name} has another tokenizer. Serve it on its own, as MODEL.")
            self.by_name[adapter_name] = served(own_tokenizer, adapter.stop_ids(), number)

    def find(self, name: str | None) -> ServedModel:
        """Returns the model with this name, or the base if there is no name."""
        if model := self.by_name.get(name or self.base_name):
            return model
        raise ApiError(404, f"This server has only {short_list(self.by_name)}.", "model_not_found", "model")

    def read(self, path: str, content: bytes) -> Post:
        """Parses and checks the body that was posted to a route."""
        body = BODIES[path].parse(content)
        prepared = body.prepare(self.find(body.model))
        for request in prepared.requests[:: body.n]:
            self._scheduler.check(request)
        return Post(path, content, body, prepared)
