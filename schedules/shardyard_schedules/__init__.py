"""Dagster schedules and sensors: when sources are checked, datasets built and failures reported."""
