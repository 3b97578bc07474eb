"""A request's life, from its arrival to its last output."""
