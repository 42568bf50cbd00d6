"""The actors of the hub: the gateway, and the director with its parts."""
