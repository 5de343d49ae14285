"""Sample sheets and named regions."""
