"""Turn the result of a search into an entry of a plan, and apply such an entry in place of a search."""
