"""Measurements behind the figures in docs/. Run each as a module, from the root of the repository."""
