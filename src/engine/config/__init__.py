"""The settings in `model.json`, and the checkpoint's files."""
