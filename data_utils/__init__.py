"""From files to micro-batches. This package alone decides tokens and masks."""
