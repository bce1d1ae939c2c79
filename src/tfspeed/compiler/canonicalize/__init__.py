"""Bring a traced function into the one form that analyses and passes expect."""
