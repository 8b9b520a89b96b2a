"""Builds that were asked for over HTTP: their records in the store, and the process that runs one."""
