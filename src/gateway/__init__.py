"""An OpenAI-compatible HTTP server. It is a gRPC client of Triton, with no model logic of its own."""
