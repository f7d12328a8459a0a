"""Weight types, the ops of a decoder, and the back ends that run them."""
