"""The driver's part in pools: starting, replacing and ending members. The core routes their calls."""
