"""Checks the public functions' arguments, and brings them into the operations' form."""
