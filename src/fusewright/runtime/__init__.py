"""What every operator family shares: targets, backend choice, registration, checks and launching."""
