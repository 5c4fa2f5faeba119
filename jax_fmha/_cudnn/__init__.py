"""The back end that hands plain dense attention to cuDNN, on GPUs where that is much faster."""
