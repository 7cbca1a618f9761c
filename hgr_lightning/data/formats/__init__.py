"""One reader for each data set layout, and their registry."""
