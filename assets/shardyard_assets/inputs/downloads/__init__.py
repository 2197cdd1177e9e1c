"""Listing sources at URLs, and downloading each of their files once."""
