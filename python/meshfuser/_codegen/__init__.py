"""From loop nests to source, and from source to cached binaries."""
