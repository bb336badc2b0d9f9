"""Holds data files only: job configs, model presets and their manifests, the chip table and MaxText's keys."""

from pathlib import Path

FOLDER = Path(__file__).parent
