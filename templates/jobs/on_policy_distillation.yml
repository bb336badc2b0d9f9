# A teacher corrects the student's own answers. `maxdeck distill --on-policy` starts from this file when it is given no
# other:
#
#   maxdeck distill --on-policy load_parameters_path=STUDENT teacher_overrides.load_parameters_path=TEACHER \
#     dataset_path=questions.jsonl
base_config: rl.yml
num_generations: 1
distill_divergence: reverse
default_learning_rate: 1e-5
