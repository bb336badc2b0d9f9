"""Turns the config files of TRL, Axolotl and LLaMA-Factory into maxdeck's, by the table in templates/importing.yml."""
