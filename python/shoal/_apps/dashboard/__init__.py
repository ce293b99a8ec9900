"""`shoal dashboard`: a read-only server, and the page in static/."""
