"""Defines and registers the class of gs:// paths. It is a file of its own because `upath` is slow to import."""

from contextlib import suppress

from upath.implementations.cloud import GCSPath
from upath.registry import register_implementation


class StrictGCSPath(GCSPath):
    """Raises when the store refuses a request. gcsfs would answer that the folder or the file does not exist."""

    __slots__ = ()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Returns whether there are objects below this path."""
        return self._type() == "directory"

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Returns whether there is an object at this path."""
        return self._type() == "file"

    def _type(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.fs.info(self.path)["type"]
        return None


register_implementation("gs", StrictGCSPath, clobber=True)
