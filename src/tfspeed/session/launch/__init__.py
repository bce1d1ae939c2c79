"""`tfspeed launch`: the part that runs the script in each worker."""
