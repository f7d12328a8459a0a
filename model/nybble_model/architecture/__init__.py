"""What a model computes, as plain data, and the families that fill it in from config.json. No torch."""
