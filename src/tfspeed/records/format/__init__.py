"""The stored format of a pack: its manifest, its checksums, and the files that TFDS reads."""
