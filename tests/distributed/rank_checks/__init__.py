"""What each rank runs. All draw the same whole problem, and compare their part with a single process's result."""
