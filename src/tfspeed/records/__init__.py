"""Pack data into TFRecord shards (pack.py), and read it back (load.py)."""
