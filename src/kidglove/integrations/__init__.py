"""What other agents and frameworks need in order to use kidglove."""
