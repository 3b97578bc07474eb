"""The engine core, the process that it runs in, and the connection to it."""
