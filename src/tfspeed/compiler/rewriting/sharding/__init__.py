"""Divide a pipeline among workers, so that each does the costly work for its own rows of every batch."""
