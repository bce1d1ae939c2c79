"""One part of the report for each command, with its fields and its wording."""
