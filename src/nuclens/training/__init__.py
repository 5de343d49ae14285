"""Train and fine-tune the networks, and refit the built-in rankers. No other package imports torch."""
