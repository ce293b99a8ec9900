"""What each rank holds, and which bytes must go where. Nothing here moves any."""
