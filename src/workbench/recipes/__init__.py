"""What a build is to be: its plan, its calibration, and the format of each layer's weights."""
