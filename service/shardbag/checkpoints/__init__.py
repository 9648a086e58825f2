"""Reading checkpoints and their configs, and importing them into a model directory."""
