"""The one subpackage that speaks Dagster. It reports what the core does, and decides nothing."""
