"""All the code that uses Triton's Python backend API."""
