"""The maths: advantages, token losses and the methods made of them. No I/O."""
