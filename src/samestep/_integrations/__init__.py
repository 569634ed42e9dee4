"""Protection for training frameworks that own the loop."""
