"""Functions, pipelines and trainings that are composed at random."""
