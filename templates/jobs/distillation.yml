# A student learns from a teacher. `maxdeck distill` starts from this file when it is given no other:
#
#   maxdeck distill model_name=smollm2-135m teacher_overrides.load_parameters_path=MODEL dataset_path=some.txt
base_config: base.yml
default_learning_rate: 2e-4
