"""Publishes the prefix cache's events over ZMQ, in vLLM's form."""
