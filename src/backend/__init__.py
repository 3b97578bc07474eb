"""Everything that knows Triton's Python backend API."""
