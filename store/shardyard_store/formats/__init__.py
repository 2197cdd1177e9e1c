"""The file formats that Shardyard reads and writes, each with its reader and its writer."""
