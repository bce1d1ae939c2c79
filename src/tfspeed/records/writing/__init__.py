"""Turn the rows of a source into shards, in steps that can be resumed after a kill."""
