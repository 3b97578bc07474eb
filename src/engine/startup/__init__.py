"""Builds a model runner: the device, the weights, the size of the KV pool and the warm-up."""
