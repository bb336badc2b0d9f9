"""Tiny transformers models with every parameter randomised, since default scales and biases hide mistakes."""

from pathlib import Path

import pytest
import safetensors
import tokenizers

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.config.architecture import text_shape, tiny_configs
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.registry import read_model_spec
from support import IDS, assert_close, maxdeck

torch = pytest.importorskip("torch")
import envy_reference  # noqa: E402, F401
import transformers  # noqa: E402

from maxdeck.engine.verify import reference  # noqa: E402
from maxdeck.engine.verify.conformance import transformers_config  # noqa: E402

VOCABULARY = 96
CONFIGS = {name: (config.pop("model_type"), config) for name, config in tiny_configs().items()}


def save_reference(name, folder, seed=0, dtype=torch.float32, **options):
    model_type, settings = CONFIGS[name] if isinstance(name, str) else name
    model = reference.randomised(transformers_config({"model_type": model_type, **settings}), seed)
    reference.save(model.to(dtype), folder, **options)
    return model


def save_chat_model(folder, seed=0, **changes):
    """A Llama that reads bytes, with a chat template. It puts a token before each text, as Llama's own does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    settings = CONFIGS["llama2"][1] | {
        "vocab_size": 258,
        "bos_token_id": 256,
        "eos_token_id": 257,
        "pad_token_id": None,
    }
    model = save_reference(("llama", settings | {"max_position_embeddings": 256} | changes), folder, seed)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def their_greedy(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def their_logprobs(model, ids=IDS):
    if not isinstance(model, torch.nn.Module):
        is_wrapped = (
            transformers.AutoConfig.from_pretrained(model).__class__ not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        kind = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(
            model, dtype="float32", attn_implementation="eager", output_loading_info=True
        )
        assert not [name for names in report.values() for name in names if "visual" not in name]
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def stored_bits(folder):
    """Each tensor's type, shape and bytes, as the safetensors library reads them."""
    files = Path(folder).glob("*.safetensors")
    return {name: dict(entry) for file in files for name, entry in safetensors.deserialize(file.read_bytes())}


def load(folder, build):
    stored = find_model(str(folder))
    model_spec = read_model_spec(text_shape(stored.architecture()))
    model = model_spec.build(build)
    return model_spec, model, load_weights(stored, model_spec, array_specs(model))


def assert_stepped_as(model, run, rate):
    """A run of one step of plain SGD moved each weight by `rate` times the gradient that `model` holds."""
    maxdeck("convert", run, f"{run}-hf", "--to", "hf")
    after = dict(transformers.AutoModelForCausalLM.from_pretrained(f"{run}-hf").named_parameters())
    for name, weight in model.named_parameters():
        assert_close((weight - after[name]).detach() / rate, weight.grad, 1e-3, name)
