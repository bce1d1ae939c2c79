"""Try candidate files, and choose one."""
