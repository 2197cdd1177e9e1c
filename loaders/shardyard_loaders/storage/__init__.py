"""Where a dataset's samples lie: in a release, or in place as tars or a `save_to_disk` folder."""
