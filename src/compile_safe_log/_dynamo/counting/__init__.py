"""Watch Dynamo compile frames, without changing what it does."""
