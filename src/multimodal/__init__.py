"""From the bytes that users send to images and waveforms."""
