"""Building what a plan finds stale, and publishing the release."""
