"""What all engines share: how they are called, observed and saved."""
