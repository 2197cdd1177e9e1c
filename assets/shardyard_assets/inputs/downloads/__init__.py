"""Sources at URLs: listing them, and downloading each file once."""
