"""Trains a tiny model by heart on one conversation, in which it reasons, calls a tool twice, and answers."""

from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory

import torch
from references import save_chat_model

from chat_templates import published

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}]
CALLS = [{"type": "function", "function": {"name": "weather", "arguments": {"city": x}}} for x in ("Oslo", "Lima")]
MESSAGES = [
    {"role": "user", "content": "Where is it warm?"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.\nAsk.", "tool_calls": CALLS},
    {"role": "tool", "content": "Snow"},
    {"role": "tool", "content": "Sun"},
    {"role": "assistant", "content": "Go to Peru.", "reasoning_content": "Clear."},
]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_start|>", "<|im_end|>"]


@contextmanager
def _one_thread():
    """Keeps PyTorch's threads from spinning on each other when the cores are busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _trained():
    with TemporaryDirectory() as folder:
        model, tokenizer = save_chat_model(folder, vocab_size=264, eos_token_id=263, max_position_embeddings=1024)
    tokenizer.add_tokens(_TAGS, special_tokens=True)
    tokenizer.chat_template = published("qwen3")
    ids = torch.tensor([tokenizer.apply_chat_template(MESSAGES, tools=TOOLS)["input_ids"]])
    labels = torch.full_like(ids, -100)
    for turn in (1, 4):
        start = len(
            tokenizer.apply_chat_template(MESSAGES[:turn], tools=TOOLS, add_generation_prompt=True)["input_ids"]
        )
        end = ids[0].tolist().index(263, start) + 1
        labels[0, start:end] = ids[0, start:end]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with torch.enable_grad(), _one_thread():
        for _ in range(500):
            loss = model(ids, labels=labels).loss
            if loss * (labels >= 0).sum() < 0.5:  # Then every token has a probability above a half.
                return model, tokenizer
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    raise AssertionError(f"The loss is still {loss}.")


def save_tool_model(folder):
    for part in _trained():
        part.save_pretrained(folder)
