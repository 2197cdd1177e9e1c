"""Reaching files: folders on a disk or behind a URL, HTTP, retries and text."""
