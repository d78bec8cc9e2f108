"""From a group to tokens: templates, truncation and the processor."""
