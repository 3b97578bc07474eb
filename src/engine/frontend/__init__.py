"""The frontend, which handles a request from its arrival to its last output."""
