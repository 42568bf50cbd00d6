"""ABot-World, version 0 and Iris: Wan models whose eight keys are added to the tokens."""
