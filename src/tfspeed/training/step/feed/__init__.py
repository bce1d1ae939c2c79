"""The feed, which brings batches to the train step in groups, from their smallest form on its device."""
