"""RL with a reward model, and with images in its prompts, against transformers."""

from pathlib import Path

import numpy as np
import pytest
from media_models import save_image, save_media_model, their_inputs, user
from references import save_chat_model, torch, transformers

from maxdeck.engine.formats.native import read_record
from support import ONE_PLAIN_STEP, assert_close, maxdeck, metrics, refused, write_jsonl

JOB = ["rl", "load_parameters_path=model", "dataset_path=prompts.jsonl", "batch_size=2", "num_generations=3"]
JOB += ["dtype=float32", "warmup_steps_fraction=0", "enable_data_shuffling=false", *ONE_PLAIN_STEP, "run_name=a"]
LETTERS = "def letters(completions):\n    return [sum(map(str.isalpha, text)) for text in completions]\n"


def test_a_reward_model_gives_transformers_scores():
    write_jsonl("prompts.jsonl", ({"prompt": text} for text in ("Hi", "A question that needs a longer row of tokens?")))
    policy, tokenizer = save_chat_model("model")
    config = type(policy.config)(**policy.config.to_dict() | {"pad_token_id": 257, "initializer_range": 0.3})
    config.num_labels = 1
    judge = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    judge.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    keys = [*JOB, "max_target_length=80", "max_prefill_predict_length=72"]
    assert "has no score head" in refused(*keys, "reward_model_path=model", "--dry-run")
    maxdeck(*keys, "reward_model_path=judge")
    groups = maxdeck("runs", "rollouts", "a", "--json").rows()
    scores = []
    for group in groups:
        for each in group["completions"]:
            chat = [{"role": "user", "content": group["prompt"]}, {"role": "assistant", "content": each["text"]}]
            scores.append(judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
            assert each["scores"] == {"reward_model": pytest.approx(scores[-1], abs=1e-4)}
    assert len(scores) == 6 and np.std(scores) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_same_text_with_two_images_and_a_resume_within_the_batch(name):
    model, processor = save_media_model(name)
    images = [save_image(f"{n}.png", 20, 28, n) for n in range(2)]
    write_jsonl("prompts.jsonl", [{"prompt": "See", "image": "0.png"}, {"prompt": [user(images[1], "See")]}])
    Path("rewards.py").write_text(LETTERS)
    keys = [*JOB, "use_multimodal=true", "reward_functions_path=rewards.py", "num_iterations=2", "learning_rate=0.01"]
    keys += ["max_target_length=96", "max_prefill_predict_length=88", "learning_rate_final_fraction=1"]
    keys += ["init_weights_seed=1"]
    maxdeck(*keys)
    completions = read_record(Path("runs/a/checkpoints/0"))["data_position"]["completions"]
    losses = []
    for number, (prompt, tokens, sampled, lead, _) in enumerate(completions):
        inputs = dict(their_inputs(processor, [user(images[number // 3], "See")], add_generation_prompt=True))
        assert inputs["input_ids"][0].tolist() == prompt
        is_placeholder = np.isin(
            tokens, [x for key, x in model.config.to_dict().items() if key[:6] in ("image_", "video_")]
        )
        assert not is_placeholder.any()  # transformers would look for more media.
        for key in [key for key in inputs if key.endswith("token_type_ids")]:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(tokens)))
        inputs["input_ids"] = torch.tensor([prompt + tokens])
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        logprobs = model(**inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(logprobs.detach(), sampled, atol=2e-4)
        losses.append(-lead * (logprobs - logprobs.detach()).exp().mean())
    torch.stack(losses).mean().backward()
    maxdeck("convert", "a", "after", "--to", "hf")
    after = dict(type(model).from_pretrained("after").named_parameters())
    for key, weight in model.named_parameters():
        if "visual" not in key and "vision" not in key:
            assert_close((weight - after[key]).detach() / 0.01, weight.grad, 1e-3, key)
    assert metrics("a", "tokens")[0] < 3 * len(completions[0][0]) + 48  # Each prompt is computed once.

    maxdeck(*keys, "steps=2")
    maxdeck(*keys, "steps=2", "run_name=whole")
    assert metrics("a") == metrics("whole")
