"""Reads Hugging Face safetensors, under their own names or, through a family's table, under ours."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
import safetensors

from maxdeck.engine.checkpoints.reader import Slices, TensorInfo
from maxdeck.engine.errors import InputError, first_line, some
from maxdeck.engine.layers.table import Link, Shape, Table
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.storage.models import HuggingFaceModel

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def weight_files(model: HuggingFaceModel) -> list[Path]:
    folder = model.fetch([INDEX_FILE])
    names = [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        places = read_json(folder / INDEX_FILE).get("weight_map")
        names = sorted({str(name) for name in places.values()}) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
            raise InputError(f"{folder / INDEX_FILE} should have a weight_map of safetensors files in its own folder.")
    folder = model.fetch(names)
    if missing := [name for name in names if not (folder / name).exists()]:
        if names != [SINGLE_FILE]:
            raise InputError(f"{model.name} lacks {some(missing)}, which its index lists. Download it again.")
        if others := sorted(folder.glob("*.safetensors")):
            return others
        raise InputError(
            f"{model.name} has no safetensors weights. Pickled ones (.bin, .pt) are never read: "
            "save the model again with transformers' save_pretrained."
        )
    return [folder / name for name in names]


class SafetensorsReader:
    def __init__(self, files: list[Path]) -> None:
        self._tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in files:
            try:
                safetensors.safe_open(path, "numpy")  # Checks the header against the file's size.
            except (safetensors.SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged or cut short ({first_line(error)}). Download it again.") from error
            with path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                if name in self._tensors:
                    raise InputError(f"{name} is in both {self._places[name][0]} and {path}. Remove the stale file.")
                self._tensors[name] = TensorInfo(tuple(entry["shape"]), _FLOATS.get(entry["dtype"], entry["dtype"]))
                self._places[name] = (path, 8 + header_bytes + entry["data_offsets"][0])

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """A view of the mapped file."""
        (path, offset), (shape, dtype) = self._places[name], self._tensors[name]
        return np.asarray(np.memmap(path, np.dtype(dtype), "r", offset, shape))[slices]


class TranslatedReader:
    """Canonical names over an outside format. Refuses unless every tensor on both sides is accounted for."""

    def __init__(self, stored: SafetensorsReader, table: Table, shapes: Mapping[str, Shape], origin: str) -> None:
        self._stored = stored
        self._links: dict[str, Link] = {}
        links, found = list(table.links(shapes)), stored.list()
        claimed = {link.theirs for link in links}
        unexplained = {name for name in found if not any(map(table.ignores, (name, table.optional_prefix + name)))}
        missing, problems = [], []
        for link in links:
            spellings = (link.theirs, link.theirs.removeprefix(table.optional_prefix), *set(link.also) - claimed)
            copies = [name for name in dict.fromkeys(spellings) if name in found]
            unexplained -= set(copies)
            if not copies:
                missing.append(link.theirs)
            elif problem := self._mismatch(link, copies):
                problems.append(problem)
            else:
                self._links |= dict.fromkeys(link.ours, replace(link, theirs=copies[0]))
        problems = [f"{origin}: {some(problems, 3)}."] if problems else []
        if missing:
            problems.append(f"{origin} lacks tensors that the model needs: {some(missing)}.")
        if unexplained:
            problems.append(f"{origin} has tensors that the model has no place for: {some(sorted(unexplained))}.")
        if unlisted := shapes.keys() - {name for link in links for name in link.ours}:
            problems.append(f"The family's weight table has no row for {some(sorted(unlisted))}.")
        if problems:
            raise InputError(*problems, "Check that model_name, the shape keys and config.json describe these weights.")

    def _mismatch(self, link: Link, copies: list[str]) -> str | None:
        for name in copies:
            shape, dtype = self._stored.list()[name]
            if shape != link.their_shape:
                return f"{name} has the shape {shape} where {link.their_shape} is expected"
            if dtype not in _FLOATS.values():
                return f"{name} is stored as {dtype} and quantized weights are not read"
        for name in copies[1:]:
            if not np.array_equal(self._stored.read(name), self._stored.read(copies[0])):
                return f"{name} differs from {copies[0]} although they are tied (set logits_via_embedding=false)"
        return None

    def list(self) -> dict[str, TensorInfo]:
        stored = self._stored.list()
        return {name: TensorInfo(link.our_shape, stored[link.theirs].dtype) for name, link in self._links.items()}

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        link = self._links[name]
        return link.to_ours(name, self._stored.read(link.theirs))[slices]


def stop_ids(model: HuggingFaceModel) -> list[int]:
    folder = model.fetch(["config.json", "generation_config.json"])
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.exists() and (ids := read_json(path).get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []
