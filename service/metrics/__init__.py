"""Prometheus metrics, counted in each process and summed when they are scraped."""
