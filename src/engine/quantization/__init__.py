"""Quantised weights: a checkpoint's config and formats, and quantising at load."""
