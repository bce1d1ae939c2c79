"""Make candidate files, and choose one. `driver.py` calls the rest."""
