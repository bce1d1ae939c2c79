"""Let a script read its own writes, while the files on disk stay as they are. Imports no TensorFlow."""
