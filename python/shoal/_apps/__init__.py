"""What the commands `check`, `dashboard` and `watch` run."""
