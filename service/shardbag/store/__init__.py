"""The model directory: manifests, packed rows and versions. Needs no torch."""
