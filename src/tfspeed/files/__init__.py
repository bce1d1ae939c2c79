"""Intercept a script's use of files. The sandbox and a cluster's workers are policies on this layer."""
