"""Which worker each session should be on, and how many workers a pool needs."""
