"""Starts the workers, runners and builds, and restarts what dies. It never makes a CUDA context."""
