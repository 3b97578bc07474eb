"""The engine core, its loop, and the frontend's connection to it. Start-up loads the core."""
