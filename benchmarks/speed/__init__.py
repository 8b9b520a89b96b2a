"""Throughput and latency of trtserve, its peers and the bare engines, one after another on one machine."""
