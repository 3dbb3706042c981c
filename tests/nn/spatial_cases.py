"""The parity table of convolutions, pools, norms and resizing."""

CASES = []
