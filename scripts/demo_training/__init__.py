"""The parts of scripts/train_demo.py: the network, its examples, its loss and its export."""
