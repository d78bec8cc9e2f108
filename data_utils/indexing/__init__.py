"""One parallel pass over the rows, whose result is kept in the cache."""
