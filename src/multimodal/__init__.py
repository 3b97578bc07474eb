"""Decoding of the files that users send into images and waveforms."""
