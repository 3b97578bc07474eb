"""Transcription with Whisper: windows, their prompts and rules, and the transcript."""
