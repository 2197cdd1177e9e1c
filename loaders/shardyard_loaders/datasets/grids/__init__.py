"""Windows of time from a grid."""
