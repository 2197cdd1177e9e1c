"""Each stored format, with its reader beside its writer."""
