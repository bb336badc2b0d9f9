"""The source has no import cycles, and a user's family file is told which names are public."""

import graphlib
from pathlib import Path

import pytest

from support import TINY, refused


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count too. Those that only a type checker follows do not."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("maxdeck", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 400  # A cycle raises, and names its modules.


def test_a_family_file_that_imports_a_missing_internal_module_is_told_what_to_import():
    Path("mine.py").write_text("from maxdeck.engine.layers.table import Row\n")
    assert "import from maxdeck.families" in " ".join(
        refused("train", *TINY, "dataset_type=synthetic", "model_file=mine.py").split()
    )
