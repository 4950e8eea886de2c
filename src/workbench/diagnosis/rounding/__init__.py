"""Find the layers whose rounding costs most by simulating it in torch, where a build for each would take too long."""
