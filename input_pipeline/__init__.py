"""From videos and images to batches of crops."""
