"""The format behind results.py, which stores a step's value so that it comes back exactly."""
