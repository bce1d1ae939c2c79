"""Say how each op runs on a batch, in one file for each family of ops."""
