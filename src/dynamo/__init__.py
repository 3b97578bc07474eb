"""A worker for NVIDIA Dynamo, whose front end and router serve the clients."""
