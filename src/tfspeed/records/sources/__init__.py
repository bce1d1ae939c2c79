"""One reader for each kind of data that can be packed. Each returns a `PackSource`."""
