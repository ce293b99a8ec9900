"""What `shoal watch` adds to a Ray call."""
