"""The maths: advantages, token losses and the methods made of them. Nothing here does I/O."""
