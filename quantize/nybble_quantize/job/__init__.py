"""One quantization from start to end: its recipe, main loop, journal and progress."""
