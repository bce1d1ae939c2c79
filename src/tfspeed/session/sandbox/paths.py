"""What native code must be given in place of a path."""


class Paths:
    """Under an overlay, that is the path itself. Subclasses send it elsewhere."""

    def to_read(self, path: str) -> str:
        return path

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        """For a file that is opened for writing."""
        return path

    def to_fill(self, path: str, depth: int) -> str:
        """For new files in `depth` levels of this folder. With none, for new files beside it."""
        return path

    def to_match(self, pattern: str) -> str:
        return pattern

    def shown(self, path: str) -> str:
        """A match, as the script would name it."""
        return path

    def root_for_graphs(self) -> str | None:
        """The folder under which a graph must read the absolute paths that it computes, if any."""
        return None
