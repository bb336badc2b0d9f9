"""Makes LoRA adapters for tiny models, with PEFT and with maxdeck."""

import media_models
import pytest
from references import save_reference, their_logprobs, torch, transformers

from support import IDS, maxdeck, write_jsonl

peft = pytest.importorskip("peft")
EXACT = {"dtype": "float32", "attn_implementation": "eager"}
JOB = ["dataset_path=ids.jsonl", "max_target_length=23", "global_batch_size=1", "eval_interval=-1", "dtype=float32"]
JOB += ["enable_lora=true", "lora_rank=2", "learning_rate=0.05", "warmup_steps_fraction=0", "attention=reference"]


def save_base(name):
    if name.startswith("media-"):
        media_models.save_media_model(name.removeprefix("media-"))
    else:
        save_reference(name, "model")


def model_classes(folder="model"):
    """The Auto classes of transformers that open the folder."""
    config = type(transformers.AutoConfig.from_pretrained(folder))
    classes = {
        transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    }
    return [kind for kind, configs in classes.items() if config in configs] or [transformers.AutoModelForSeq2SeqLM]


def save_adapter(folder="adapter", base="model", vocabulary=None, **settings):
    """Returns PEFT's log-probabilities. Everything that it trains is moved at random."""
    model = model_classes(base)[-1].from_pretrained(base, **EXACT)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.normal_(0, 0.2)
    adapted.save_pretrained(folder)
    return their_logprobs(adapted)


def train(*keys, base="model", name="tuned"):
    write_jsonl("ids.jsonl", [{"text": IDS}] * 8)
    maxdeck("train", f"load_parameters_path={base}", *JOB, "steps=2", f"run_name={name}", *keys)
