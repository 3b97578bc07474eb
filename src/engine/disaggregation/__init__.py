"""The KV connector between engines: one computes a prompt, and another reads its blocks through NIXL."""
