"""Post-training speed: `maxdeck sft`, `dpo` and `rl` beside TRL's trainers, on a CPU, in alternating rounds.

    python benchmarks/beside_trl.py [sft] [lora] [dpo] [dpo-small] [grpo] [grpo-cut] [grpo-long] --peer-python PYTHON

Both train a real model with float32 weights, AdamW and clipping, on the same rows, and each round has its own
seed. Time is the wall clock between the ends of steps, after a warm-up. maxdeck has its default dtype. In the first
round, TRL runs with each of its settings and dtypes, compiled and not, and its best counts. The job `lora`
trains an adapter for 20 steps and saves it, and is also timed as a whole process, from an empty compilation cache.
"""

import argparse
import ast
import inspect
import itertools
import json
import os
import random
import statistics
import sys
import sysconfig
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from throughput import CPU_DTYPES, KEEPING, PROGRAM, output_of

MODEL, WARM_UP_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1
ROWS, LENGTH, PROMPTS, GENERATIONS = 2, 512, 2, 8
PAIRS, PAIR_LENGTH = {"dpo": 32, "dpo-small": 8}, 256
TIMED_STEPS = {"sft": 10, "lora": 19}  # Other jobs have 3.
# For a prompt and its completion. The second cuts nearly all completions off. The third's prompts fill their room.
ROOM = {"grpo": (64, 256), "grpo-cut": (48, 128), "grpo-long": (512, 128)}
OURS = {"sft": f"sft global_batch_size={ROWS} max_target_length={LENGTH}"} | {
    job: f"rl batch_size={PROMPTS} num_generations={GENERATIONS} max_prefill_predict_length={prompt} "
    f"max_target_length={prompt + new} reward_functions_path=rewards.py"
    for job, (prompt, new) in ROOM.items()
}
OURS["lora"] = f"{OURS['sft']} enable_lora=true lora_rank=16 enable_checkpointing=true jax_cache_dir=compiled"
OURS |= {job: f"dpo global_batch_size={pairs} max_target_length={PAIR_LENGTH}" for job, pairs in PAIRS.items()}
SFT_SETTINGS = {
    "packed": {"packing": True, "per_device_train_batch_size": ROWS},
    "packed, a row at a time": {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS},
    "grouped by length": {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 5},
}
DPO_SETTINGS = {f"{size} pair(s) at a time": {"per_device_train_batch_size": size} for size in (1, 2, 8)}
GRPO_SETTINGS = {
    "as it comes": {},
    "four rows at a time": {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": PROMPTS * GENERATIONS // 4,
    },
}
SETTINGS = (
    {"sft": SFT_SETTINGS, "lora": SFT_SETTINGS}
    | dict.fromkeys(PAIRS, DPO_SETTINGS)
    | dict.fromkeys(ROOM, GRPO_SETTINGS)
)


def vowels(completions, **fields):
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [sum(map(text.count, "aeiou")) / (1 + len(text)) for text in texts]


def documented_functions():
    """Of Python's standard library: the code, and its docstring."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (words := ast.get_docstring(node)) and node.body[1:]:
                node.body = node.body[1:]
                yield node.name, ast.unparse(node), words


def long_questions(tokens):
    """Each has about that many tokens, with those of the chat template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    question = "\n\nExplain in detail what this code does."
    room = tokens - len(tokenizer.apply_chat_template([{"role": "user", "content": question}])["input_ids"]) - 6
    codes = (tokenizer.encode(code) for _, code, _ in documented_functions())
    return [tokenizer.decode(ids[:room]) + question for ids in itertools.islice((x for x in codes if x[room:]), 32)]


def preference_pairs():
    """Sequences have from 100 to 250 tokens, of which the prompt and the chat template are about three quarters."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    template = len(
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)["input_ids"]
    )
    draw = random.Random(0)
    codes = (ids for _, code, _ in documented_functions() if len(ids := tokenizer.encode(code)) > PAIR_LENGTH)
    for ids in itertools.islice(codes, 160):
        length = draw.randint(100, 230)
        sizes = [3 * length // 4 - template, *(int(length / 4 * draw.uniform(0.7, 1.3)) for _ in range(2))]
        prompt, chosen, rejected = (
            tokenizer.decode(ids[at : at + size]) for at, size in zip((0, 170, 90), sizes, strict=True)
        )
        answers = {"chosen": chosen, "rejected": rejected}
        yield {"prompt": [{"role": "user", "content": prompt}]} | {
            side: [{"role": "assistant", "content": text}] for side, text in answers.items()
        }


@cache
def rows_of(job):
    if job in PAIRS:
        return [*preference_pairs()]
    if job == "grpo":
        sums = itertools.product(range(3, 9), range(6, 13), range(2, 18))
        asked = (f"A shop has {a} boxes of {b} pens, and sells {c} pens. How many are left?" for a, b, c in sums)
        return [{"prompt": [{"role": "user", "content": text}]} for text in asked]
    if job == "grpo-long":
        return [{"prompt": [{"role": "user", "content": text}]} for text in long_questions(ROOM[job][0])]
    found = [each for each in documented_functions() if len(each[1] + each[2]) < 1200][:1000]
    if job == "grpo-cut":
        return [{"prompt": [{"role": "user", "content": f"Write the function {name[:16]}."}]} for name, *_ in found]
    return [
        {
            "prompt": [{"role": "user", "content": f"Write the docstring.\n\n{code}"}],
            "completion": [{"role": "assistant", "content": words}],
        }
        for _, code, words in found
    ]


def timed(steps):
    """From each step's end, its tokens and its mean completion: seconds a step, tokens a second, and that mean."""
    (ends, tokens, lengths), count = zip(*steps[WARM_UP_STEPS - 1 :], strict=True), len(steps) - WARM_UP_STEPS
    return (ends[-1] - ends[0]) / count, sum(tokens[1:]) / (ends[-1] - ends[0]), statistics.mean(lengths[1:])


def by_maxdeck(job, steps, keys, seed):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(job)))
        Path(folder, "rewards.py").write_text(inspect.getsource(vowels))
        shared = f"load_parameters_path={MODEL} dataset_path=rows.jsonl steps={steps} learning_rate=1e-6 run_name=a"
        command, own = OURS[job].split(maxsplit=1)
        words = f"{command} {shared} hardware=cpu eval_interval=-1 enable_checkpointing=false {own}"
        words += f" init_weights_seed={seed} data_shuffle_seed={seed} enable_data_shuffling={job in TIMED_STEPS}"
        output_of([*PROGRAM, *words.split(), *keys], cwd=folder)
        events = [
            json.loads(line) for log in Path(folder, "runs/a/events/host0").glob("*.jsonl") for line in log.open()
        ]
    return timed([(x["time"], x["tokens"], x.get("completion_tokens", 0)) for x in events if x["type"] == "step"])


def in_trl(job, steps, options):
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            if "num_tokens" in logs and "loss" in logs:
                new = logs["num_tokens"] - sum(each[1] for each in found)
                found.append((time.time(), new, logs.get("completions/mean_length", 0)))

    found, data = [], datasets.Dataset.from_list(json.load(sys.stdin))
    plain = {"use_cpu": True, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    plain |= {"max_steps": steps, "learning_rate": 1e-6, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    with tempfile.TemporaryDirectory() as folder:
        if job in ("sft", "lora"):
            adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job == "lora" else None
            settings = trl.SFTConfig(folder, max_length=LENGTH, **plain | options)
            trainer = partial(trl.SFTTrainer, args=settings, peft_config=adapter)
        elif job in PAIRS:
            plain |= {"train_sampling_strategy": "sequential", "max_length": PAIR_LENGTH}
            plain |= {"gradient_accumulation_steps": PAIRS[job] // options["per_device_train_batch_size"]}
            trainer = partial(trl.DPOTrainer, args=trl.DPOConfig(folder, **plain | options))
        else:
            plain |= {"per_device_train_batch_size": PROMPTS * GENERATIONS, "num_generations": GENERATIONS}
            plain |= {"shuffle_dataset": False}
            settings = trl.GRPOConfig(folder, max_completion_length=ROOM[job][1], loss_type="grpo", **plain | options)
            trainer = partial(trl.GRPOTrainer, args=settings, reward_funcs=vowels)
        trainer = trainer(MODEL, train_dataset=data, callbacks=[Clock()])
        trainer.train()
        if job == "lora":
            trainer.save_model()
    return timed(found)


def by_trl(python, job, steps, options, seed):
    command = [python, __file__, "--as-peer", json.dumps([job, steps, options | {"seed": seed}])]
    return json.loads(output_of(command, env=os.environ | KEEPING, input=json.dumps(rows_of(job))).splitlines()[-1])


def compare(job, args):
    """SFT by its tokens, since the two fill their batches differently, and the others by their steps."""
    steps = WARM_UP_STEPS + (args.steps or TIMED_STEPS.get(job, 3))
    rows_of(job)  # They are made before any clock starts.
    runs = {"maxdeck": partial(by_maxdeck, job, steps, args.key)}
    dtypes = [args.dtype] if args.dtype else CPU_DTYPES
    modes = ["eager"] if args.eager else ["eager", "torch.compile"]
    settings = SETTINGS[job]
    settings = {name: settings[name] for name in args.setting if name in settings} or settings
    for (name, options), dtype, mode in itertools.product(settings.items(), dtypes, modes):
        options = options | {"bf16": dtype == "bfloat16", "torch_compile": mode != "eager"}
        runs[f"TRL, {name}, {dtype}, {mode}"] = partial(by_trl, args.peer_python, job, steps, options)
    speeds = {who: [] for who in runs}
    for seed in range(args.rounds):
        for who, run in runs.items():
            started = time.perf_counter()
            seconds, tokens, length = run(seed)
            whole = f", {time.perf_counter() - started:.0f} s in all"
            speeds[who].append(tokens if job in TIMED_STEPS else 1 / seconds)
            completions = f", completions of {length:.0f} tokens" * (job in ROOM)
            print(f"  {job}, {who}: {seconds:.2f} s a step, {tokens:,.0f} tokens/s{completions}{whole}", flush=True)
        best = max([*runs][1:], key=lambda who: speeds[who][0])
        runs = {who: runs[who] for who in ("maxdeck", best)}
    ratios = sorted(ours / theirs for ours, theirs in zip(speeds["maxdeck"], speeds[best], strict=True))
    print(f"{job}: {statistics.median(ratios):.2f}x {best} (rounds from {ratios[0]:.2f}x to {ratios[-1]:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(OURS)}; else all")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has TRL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="that are timed")
    parser.add_argument("--key", action="append", default=[], help="key=value, for maxdeck")
    names = [*SFT_SETTINGS, *DPO_SETTINGS, *GRPO_SETTINGS]
    parser.add_argument("--setting", action="append", default=[], choices=names, help="TRL's best, if it is known")
    parser.add_argument("--dtype", choices=CPU_DTYPES, help="TRL's best, if it is known")
    parser.add_argument("--eager", action="store_true", help="if torch.compile is known not to help TRL")
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        print(json.dumps(in_trl(*json.loads(arguments.as_peer))))
    for name in () if arguments.as_peer else arguments.jobs or OURS:
        compare(name, arguments)
