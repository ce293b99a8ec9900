"""`shoal check`: tests a cluster before a job."""
