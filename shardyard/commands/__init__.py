"""One module for each command. Slow imports are deferred until the command runs."""
