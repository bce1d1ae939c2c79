"""The interface that says which path native code must be given in place of the script's."""


class PathMap:
    """Maps each path to itself, as suits an overlay. Subclasses send paths elsewhere."""

    is_identity = True

    def to_read(self, path: str) -> str:
        return path

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        """Return the path of a file that may be opened for writing."""
        return path

    def to_fill(self, path: str, depth: int) -> str:
        """Return a path that may get new files `depth` levels down, or beside it if that is 0."""
        return path

    def to_match(self, pattern: str) -> str:
        return pattern

    def to_script(self, path: str) -> str:
        """Return the name by which the script knows a mapped path."""
        return path

    def root_for_graphs(self) -> str | None:
        """Return the folder under which a graph must read the absolute paths that it computes, if any."""
        return None
