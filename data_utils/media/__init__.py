"""Finding and decoding pictures and videos."""
