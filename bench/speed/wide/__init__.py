"""Each feature through each interface, with small inputs and large ones."""
