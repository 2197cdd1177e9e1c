"""File access: local and remote folders, HTTP, retries and text decoding."""
