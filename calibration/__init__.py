"""Photos to activation ranges to a graph with Q/DQ nodes."""
