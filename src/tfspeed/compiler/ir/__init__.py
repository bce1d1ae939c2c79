"""The intermediate representation: a tree of stages, whose functions are frozen graphs of ops."""
