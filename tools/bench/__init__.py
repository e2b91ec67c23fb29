"""Measures Hailwire beside its peers. `scenarios.py` lists what is measured."""
