"""What every causal Wan video model shares. A `Family` holds what one of them has of its own."""
