"""The model families, and the two back ends that load them: `native` and `transformers`."""
