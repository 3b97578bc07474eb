"""Vectors and scores: how a checkpoint pools, and the requests that ask for them."""
