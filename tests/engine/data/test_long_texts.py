"""A long text is tokenized in windows, with the result of one call."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from maxdeck.engine.data.tokenizers import long_texts
from maxdeck.engine.data.tokenizers import tokenizer as tokenizers
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer
from support import sentences

TEXTS = {
    "words": "\n".join(sentences(900)),
    "one letter": "a" * 30_001,
    "no spaces": "".join(np.random.default_rng(0).choice([*"東京🙂0123"], 30_000)),
    "spaces": "x" + " " * 20_000 + "the cat " * 2000,
}


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)], ids=type)
def test_windows_give_the_tokens_of_one_call(splitter, tmp_path, monkeypatch):
    for module in (long_texts, tokenizers):
        monkeypatch.setattr(module, "WINDOW_CHARACTERS", 2**13)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = splitter
    trained.train_from_iterator([text[:400] for text in TEXTS.values()], trainers.BpeTrainer(vocab_size=120))
    trained.save("tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    tokenizer = HuggingFaceTokenizer(tmp_path)
    for text in TEXTS.values():
        whole = trained.encode(text)
        assert tokenizer.encode(text) == whole.ids
    np.testing.assert_array_equal(tokenizer.pieces(text)[1], whole.offsets)

    lengths, encode = [], tokenizer._with_offsets
    monkeypatch.setattr(tokenizer, "_with_offsets", lambda text: lengths.append(len(text)) or encode(text))
    tokenizer.encode(TEXTS["words"])
    assert max(lengths) == long_texts.WINDOW_CHARACTERS < len(TEXTS["words"])
