"""Networks whose graph differs with every example: the tasks, and each engine's code for them."""
