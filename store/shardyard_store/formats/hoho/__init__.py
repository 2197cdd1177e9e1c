"""The files of the HoHo roof dataset: raw samples, scene records and the legacy pickled shards."""
