"""Seeing a step's plan before it runs, and its trace afterwards.

The attribute `plait.explain` is the function, so import from this package with `from plait.explain import ...`.
"""
