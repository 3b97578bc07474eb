"""Fusers put our ops in the place of parts of a transformers model."""
