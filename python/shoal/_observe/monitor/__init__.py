"""A run's health and figures over time: findings, metrics, the summary and traces."""
