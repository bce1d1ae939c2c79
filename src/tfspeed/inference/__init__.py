"""Make models smaller and faster for inference. To follow one `compress`, start at `search/driver.py`."""
