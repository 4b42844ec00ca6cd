"""From the sharded program to one rank's kernels and host program."""
