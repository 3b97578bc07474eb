"""The kinds of cache, one class each. docs/adding-a-cache.md shows how to add one."""
