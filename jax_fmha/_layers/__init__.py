"""What the layers for Flax, Keras and Equinox share. It imports no framework."""
