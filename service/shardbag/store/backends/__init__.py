"""Where a model directory's files lie: on a disk, or in a bucket."""
