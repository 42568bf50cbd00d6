"""What a name costs, on each store."""
