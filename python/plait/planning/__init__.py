"""Seeing a step's plan before it runs, and choosing one."""
