# Each family trains, is exported with the same logits, and decodes from that export.
#
#   maxdeck suite run models                     a tiny shape of each
#   maxdeck suite run models --hardware v6e-8    the smallest preset of each, where that has room
time_limit: 10m

variables:
  rows: max_target_length=32 global_batch_size=4 learning_rate=1e-2 steps=10

full_size:
  time_limit: 1h
  rows: max_target_length=1024 per_device_batch_size=1 learning_rate=1e-4 steps=20

jobs:
  train:
    matrix: {family: families}
    run: train model_name=${family} dataset_type=synthetic ${rows}
  export:
    matrix: {family: families}
    run: convert ${train} ${out} --to hf --verify
  decode:
    matrix: {family: families}
    run: generate ${export} --input ${data}/ids.jsonl --max-new-tokens 8 --ignore-eos --json
