"""Decoding and encoding images."""
