"""The engine. Its front lives here: settings, prompts, detokenising and the link to the step loop."""
