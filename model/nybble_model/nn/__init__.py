"""The decoder and its sublayers, written once against the ops of a back end."""
