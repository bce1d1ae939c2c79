"""The record of what was measured and decided, and its rendering. Nothing here measures."""
