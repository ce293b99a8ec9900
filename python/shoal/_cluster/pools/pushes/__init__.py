"""The coordinator of a channel into a pool. It decides who gets which version, and from whom."""
