"""How values, batches and errors travel between processes."""
