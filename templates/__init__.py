"""Data only: job configs, model presets and their manifests, the chip table, MaxText's keys."""

from pathlib import Path

FOLDER = Path(__file__).parent
