# Pre-training, or continued training, on text. Every key has a default, so a job names only its model and data:
#
#   maxdeck train base.yml model_name=qwen3-0.6b tokenizer_path=Qwen/Qwen3-0.6B dataset_path='data/*.jsonl'
#
# `maxdeck config show base.yml` lists the keys, and `maxdeck config explain KEY` describes one.
base_output_directory: ./runs
