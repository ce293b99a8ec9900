"""Between a chat's messages and the tokens that the model reads and writes."""
