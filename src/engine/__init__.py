"""The engine. A frontend prepares requests and detokenises outputs; an engine core runs the model."""
