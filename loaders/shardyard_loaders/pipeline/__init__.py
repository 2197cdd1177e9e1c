"""From sample indices to batches on a device, with prefetching."""
