"""Does each post-training job learn? Makes up its data, runs it as a user would, and scores unseen examples.

    python benchmarks/learning.py FOLDER [lora] [dpo] [distill] [rl] [tools] [asynchronous]

It prints each command. The folder keeps the data and the runs, so that a second call resumes.
"""

import argparse
import itertools
import json
import os
import random
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ada", "Boris", "Chen", "Dana", "Emil", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena", "Mateo", "Nia"]
NAMES += ["Omar", "Pia", "Quinn", "Rosa", "Sven", "Tara"]
CITIES = ["Lima", "Oslo", "Cairo", "Perth", "Quito", "Delhi", "Turin", "Accra", "Kyoto", "Dakar", "Bern", "Hanoi"]
REWARDS = """import random


def exact(completions, answer):  # The built-in `math` takes a bare digit too, and GRPO may then drop the format.
    return [text.strip() == f"#### {digit}" for text, digit in zip(completions, answer)]


def shuffled(completions, answer):
    return random.Random("".join(completions)).sample(exact(completions, answer), len(completions))
"""
TINY_POLICY = "base_emb_dim=64 base_mlp_dim=192 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4"
TINY_POLICY += " head_dim=16 max_target_length=128 global_batch_size=8"
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
LOCKER = """import random
import time


class Locker:
    def reset(self, answer):
        self.code = random.choice("0123456789") if IS_SHUFFLED else answer

    def look(self) -> str:
        'Reads the code.'
        time.sleep(SECONDS)
        return self.code
"""


def maxdeck(command):
    print(f"$ maxdeck {command}", flush=True)
    program = [sys.executable, "-P", "-m", "maxdeck", *shlex.split(command)]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return done.stdout


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def logged(run, kind, field):
    lines = (line for log in sorted(Path("runs", run, "events/host0").iterdir()) for line in log.open())
    return [event[field] for event in map(json.loads, lines) if event["type"] == kind]


def held_out(run, field):
    """Before the first step, and after the last."""
    found = logged(run, "eval", field)
    return found[0], found[-1]


def answers(model, tokenizer, prompts, tokens):
    """Greedy, by the tokenizer's chat template. The prompts are left in asked.jsonl."""
    from transformers import AutoTokenizer

    render = partial(AutoTokenizer.from_pretrained(tokenizer).apply_chat_template, add_generation_prompt=True)
    write("asked.jsonl", ({"input_ids": render([{"role": "user", "content": x}])["input_ids"]} for x in prompts))
    printed = maxdeck(f"generate {model} --input asked.jsonl --max-new-tokens {tokens} --json")
    return [json.loads(line)["text"].strip() for line in printed.splitlines()]


def people(names, cities, count):
    draw = random.Random(0)
    for _ in range(count):
        person = {"name": draw.choice(names), "age": draw.randint(18, 90), "city": draw.choice(cities)}
        yield "{name} is {age} and lives in {city}.".format(**person), person


def lora():
    """A sentence is to be answered with its facts as JSON. The names and cities of the test are new."""
    import peft
    import torch
    import transformers

    write("facts.jsonl", ({"prompt": x, "completion": json.dumps(y)} for x, y in people(NAMES[:14], CITIES[:8], 300)))
    keys = "max_target_length=128 global_batch_size=4 steps=16 learning_rate=1e-3 eval_steps=1"
    maxdeck(f"sft load_parameters_path={SMOL} dataset_path=facts.jsonl enable_lora=true {keys} run_name=facts")
    unseen = dict(people(NAMES[14:], CITIES[8:], 20))
    for model in (SMOL, "facts"):
        right = sum(
            text == json.dumps(x) for text, x in zip(answers(model, SMOL, unseen, 32), unseen.values(), strict=True)
        )
        print(f"{model}: {right} of {len(unseen)} unseen answers are exactly right")
    maxdeck("convert facts adapter --to peft --force")
    ours = json.loads(maxdeck("score facts --input asked.jsonl --json").splitlines()[0])["token_logprobs"]
    base, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
        torch.tensor(json.loads(Path("asked.jsonl").read_text().splitlines()[0])["input_ids"]),
    )
    theirs = peft.PeftModel.from_pretrained(base, "adapter")(ids[None]).logits[0, :-1].log_softmax(-1)
    gap = (theirs.gather(1, ids[1:, None])[:, 0] - torch.tensor(ours)).abs().max()
    print(f"PEFT's log-probabilities are within {gap:.1e} of ours")


def dpo():
    """Both answers have the same words, but only the chosen one gives the fact that was asked for."""

    def pairs(*choices):
        for number, (text, person) in enumerate(people(*choices)):
            both = ["{name} is {age}.".format(**person), "{name} lives in {city}.".format(**person)]
            question = ("How old is {name}?", "Where is {name}'s home?")[number % 2].format(**person)
            yield {"prompt": f"{text} {question}", "chosen": both[number % 2], "rejected": both[1 - number % 2]}

    write("pairs.jsonl", pairs(NAMES[:14], CITIES[:8], 200))
    write("new-pairs.jsonl", pairs(NAMES[14:], CITIES[8:], 40))
    keys = "max_target_length=72 global_batch_size=4 steps=16 learning_rate=2e-4 enable_lora=true run_name=preferring"
    maxdeck(f"dpo load_parameters_path={SMOL} dataset_path=pairs.jsonl eval_dataset_path=new-pairs.jsonl {keys}")
    print(f"{held_out('preferring', 'accuracy')[1]:.1%} of unseen pairs are ranked rightly")


def distill():
    """The quickstart's model, trained for longer, teaches one of an eighth its size."""
    maxdeck("train quickstart steps=2000 run_name=teacher")
    small = "base_emb_dim=48 base_mlp_dim=144 base_num_decoder_layers=2 head_dim=12 steps=1000 learning_rate=8e-3"
    for seed in range(2):
        keys = f"quickstart {small} init_weights_seed={seed} eval_steps=32 final_sample_tokens=0"
        maxdeck(f"train {keys} run_name=alone-{seed}")
        maxdeck(f"distill {keys} teacher_overrides.load_parameters_path=teacher run_name=taught-{seed}")
        print(
            "Held-out loss: {:.4f} alone, {:.4f} taught".format(
                *(held_out(f"{x}-{seed}", "loss")[1] for x in ("alone", "taught"))
            )
        )


def rl():
    """Name the largest of four digits. The model starts out naming any of them, in the right format."""
    draw, lists = random.Random(0), ["".join(digits) for digits in itertools.permutations("0123456789", 4)]
    draw.shuffle(lists)
    write("guesses.jsonl", ({"prompt": x, "completion": f"#### {draw.choice(x)}"} for x in lists[256:]))
    write("questions.jsonl", ({"prompt": x, "answer": max(x)} for x in lists[256:]))
    write("new-questions.jsonl", ({"prompt": x, "answer": max(x)} for x in lists[:256]))
    Path("rewards.py").write_text(REWARDS)
    shape = f"{TINY_POLICY} vocab_size=264 tokenizer_path=bytes"
    maxdeck(f"sft {shape} dataset_path=guesses.jsonl steps=600 learning_rate=3e-3 run_name=guessing")
    keys = "load_parameters_path=guessing dataset_path=questions.jsonl eval_dataset_path=new-questions.jsonl"
    keys += " max_target_length=40 max_prefill_predict_length=32 batch_size=8 num_batches=60 learning_rate=3e-4"
    keys += " num_iterations=2 eval_interval=1000 reward_functions_path=rewards.py"
    kinds = {"grpo": "exact", "gspo": "exact loss_algo=gspo grpo_epsilon=4e-4", "shuffled": "shuffled"}
    runs = {f"{name}-{seed}": (own, seed) for name, own in kinds.items() for seed in range(3)}
    for run, (own, seed) in runs.items():
        maxdeck(f"rl {keys} reward_functions={own} init_weights_seed={seed} data_shuffle_seed={seed} run_name={run}")
    for run in ("guessing", *runs):
        texts = answers(run, "runs/guessing/checkpoints/599/tokenizer", lists[:256], 8)
        right = sum(text == f"#### {max(x)}" for text, x in zip(texts, lists, strict=False))
        formed = sum(bool(re.fullmatch(r"#### \d", text)) for text in texts)
        print(f"{run}: {right / 256:.1%} of unseen answers are right, and {formed / 256:.1%} have the format")


def locker_keys():
    """Prepares the task of naming a digit that only a tool knows, and returns the keys of its RL job.

    The initial model calls the tool in 30% of its episodes, and answers with the tool's result in half of those.
    """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    draw = random.Random(0)
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}

    def guess():
        code, other = draw.choices("0123456789", k=2)
        looking = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": code}]
        answer = {"role": "assistant", "content": f"#### {draw.choice([code, other])}"}
        messages = [{"role": "user", "content": "Code?"}, *looking * (draw.random() < 0.3), answer]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "look"}}]}

    inner = ByteLevelBPETokenizer()
    words = ["look", "user", "Code", "assistant", "####", f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>"]
    inner.train_from_iterator(words * 2, vocab_size=320, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer, eos_token="</s>")
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.save_pretrained("words")
    write("looking.jsonl", (guess() for _ in range(4000)))
    for name, count in (("codes.jsonl", 4000), ("new-codes.jsonl", 256)):
        write(name, ({"prompt": "Code?", "answer": str(draw.randrange(10))} for _ in range(count)))
    Path("rewards.py").write_text(REWARDS)
    shape = f"{TINY_POLICY} vocab_size=320 tokenizer_path=words"
    maxdeck(f"sft {shape} dataset_path=looking.jsonl steps=400 learning_rate=3e-3 run_name=looking")
    keys = "load_parameters_path=looking dataset_path=codes.jsonl eval_dataset_path=new-codes.jsonl eval_steps=-1"
    keys += " max_target_length=64 max_prefill_predict_length=16 batch_size=8 num_batches=200 learning_rate=1e-3"
    keys += " eval_interval=1000 reward_functions_path=rewards.py reward_functions=exact max_turns=2 loss_algo=dr-grpo"
    keys += " learning_rate_final_fraction=1"
    keys += " num_eval_passes=2"  # So it samples. A greedy answer could be right after hardly any learning.
    for name, is_shuffled, seconds in (("true", False, 0), ("shuffled", True, 0), ("slow", False, 1)):
        Path(f"{name}.py").write_text(f"IS_SHUFFLED = {is_shuffled}\nSECONDS = {seconds}\n{LOCKER}")
    return keys


def on_three_seeds(name, keys):
    for seed in range(3):
        run = f"locker-{name}-{seed}"
        maxdeck(f"rl {keys} init_weights_seed={seed} data_shuffle_seed={seed} run_name={run}")
        print("{}: {:.1%} of unseen codes were right, and now {:.1%} are".format(run, *held_out(run, "accuracy")))


def tools():
    """The target is an accuracy of 90% on each seed, and of at most 25% when the tool's results are shuffled."""
    keys = locker_keys()
    for name in ("true", "shuffled"):
        on_three_seeds(name, f"{keys} environment_path={name}.py")


def asynchronous():
    """The same task and target, two batches ahead. Then the time of 30 steps, with a tool that takes a second."""
    keys = locker_keys()
    on_three_seeds("ahead", f"{keys} environment_path=true.py off_policy_steps=2")
    seconds = []
    for ahead in (0, 2):
        # The model hardly changes, so that both runs call the tool equally often.
        slow = "environment_path=slow.py num_batches=50 learning_rate=1e-9 eval_interval=-1"
        maxdeck(f"rl {keys} {slow} off_policy_steps={ahead} run_name=waiting-{ahead}")
        times = logged(f"waiting-{ahead}", "step", "time")
        seconds.append((times[45] - times[15]) / 30)  # Earlier steps compile, and the last ones start no episodes.
    print("A step takes {:.2f} s, or {:.2f} s asynchronously: {:.2f}x".format(*seconds, seconds[0] / seconds[1]))


if __name__ == "__main__":
    JOBS = {job.__name__: job for job in (lora, dpo, distill, rl, tools, asynchronous)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; else all")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    for name in options.jobs or JOBS:
        JOBS[name]()
