"""Decoding and resizing images while building, which several recipes share."""
