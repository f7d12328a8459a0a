"""The ops in plain torch: slow, portable, and the definition of the right answer."""
