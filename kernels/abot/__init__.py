"""ABot-World: a causal video diffusion transformer (DiT) that eight keys steer."""
